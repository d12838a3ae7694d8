"""The noise of the coupled-generation script of Corvelo Benz et al., to reproduce its results."""

from collections.abc import Callable

import torch

from cftokens.base.errors import InputError
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.joint_vocabulary import JointVocabulary


def _joint_positions(joint: JointVocabulary, columns: LogitColumns) -> torch.Tensor:
    """The joint id of each of a model's columns."""
    spellings = joint.spellings(columns.table)
    if missing := sum(token not in joint.ids for token in spellings.values()):
        raise InputError(
            f"The joint vocabulary lacks {missing:,} of this model's tokens, and --coupling stream needs all."
            f" Add the model with `cftokens build-vocab --match {joint.match} --models NAME`."
        )
    ids = [joint.ids[spellings[i]] if i in spellings else 0 for i in range(columns.width)]
    return torch.tensor(ids, device=columns.device)


class StreamCoupling(Coupling):
    """One torch generator, seeded once. Each step draws over the whole joint vocabulary.

    Its `keys` are joint ids, so the noise changes with the device and with the vocabulary.
    """

    needs_vocabulary = True

    def __init__(self, seed: int, keys: torch.Tensor, joint: JointVocabulary, device: torch.device) -> None:
        super().__init__(seed, keys)
        self.merges_twins = joint.match == "bytes"
        self._size = len(joint.ids)
        self._generator = torch.Generator(device).manual_seed(seed)
        self._states = [self._generator.get_state()]  # the generator before each step

    @classmethod
    def source(cls, columns: LogitColumns, joint: JointVocabulary | None, device: str) -> Callable[[int], Coupling]:
        assert joint
        ids = _joint_positions(joint, columns)
        return lambda seed: cls(seed, ids, joint, torch.device(device))

    def gumbels(self, index: int) -> torch.Tensor:
        for step in range(min(index, len(self._states) - 1), index + 1):
            self._generator.set_state(self._states[step])
            u = torch.rand(self._size, generator=self._generator, device=self._generator.device)
            if step + 1 == len(self._states):
                self._states.append(self._generator.get_state())
        return -torch.log(-torch.log(u + 1e-20) + 1e-20)

    def clocks(self, index: int) -> torch.Tensor:
        return self.gumbels(index).to(self.keys.device)[self.keys].double().neg_().exp_()


COUPLING = StreamCoupling
