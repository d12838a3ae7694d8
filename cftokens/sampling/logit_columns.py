"""A model's logit columns as the noise sees them: each one an entry, a twin of another, or nothing."""

import numpy as np
import torch

from cftokens.sampling.shortlist import Shortlist
from cftokens.text.table import TokenTable


class LogitColumns:
    def __init__(self, table: TokenTable, width: int, device: torch.device) -> None:
        self.table, self.width, self.device = table, width, device
        self.keys = self.tensor([table.keys.get(i, 0) for i in range(width)])
        self.shortlist = Shortlist(self.keys) if self.keys.is_cpu else None
        #: The columns that no token has.
        self.unused_ids = self.tensor([i for i in range(width) if i not in table.entries])

        groups = ([i for i in ids if i < width] for ids in table.ids_of.values() if len(ids) > 1)
        #: Ids that share an entry, by the first of them, whose column stands for all.
        self.twins = {ids[0]: ids for ids in groups if len(ids) > 1}
        self._leader = {i: leader for leader, ids in self.twins.items() for i in ids}
        self._followers = self.tensor([i for i, leader in self._leader.items() if i != leader])
        self._leaders = self.tensor([leader for i, leader in self._leader.items() if i != leader])

        self._first = self.tensor([self.leader(i) for i in range(width)])

        # Row 0 of the members is for the columns that have no twins.
        size = max(map(len, self.twins.values()), default=0)
        self._members = self.tensor([(ids * size)[:size] for ids in ([0], *self.twins.values())])
        self._group = torch.zeros(width, dtype=torch.long, device=device)
        self._group[self.tensor(list(self.twins))] = torch.arange(1, len(self.twins) + 1, device=device)

    def leader(self, token: int) -> int:
        return self._leader.get(token, token)

    def merged(self, probabilities: torch.Tensor) -> torch.Tensor:
        """[rows, width], with each entry's whole probability in its leader's column."""
        if not self.twins:
            return probabilities
        shares = probabilities[:, self._followers]
        return probabilities.index_add(1, self._leaders, shares).index_fill_(1, self._followers, 0)

    def shares(self, probabilities: torch.Tensor, leaders: torch.Tensor) -> torch.Tensor:
        """The probabilities of the twins behind one leader a row, in the order of `twins`."""
        return probabilities.gather(1, self._members[self._group[leaders]])

    def twin(self, probabilities: torch.Tensor, leaders: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """The id that a uniform picks among the twins behind one leader a row, without leaving the device."""
        if not self.twins:
            return leaders
        members = self._members[groups := self._group[leaders]]
        is_own = (members == members[:, :1]).cumsum(1) == 1  # a small group is padded with itself
        totals = (probabilities.gather(1, members) * is_own).cumsum(1)
        at = ((totals < totals[:, -1:] * draws[:, None]) | (totals == 0)).sum(1, keepdim=True)
        return torch.where(groups > 0, members.gather(1, at.clamp_(max=members.shape[1] - 1))[:, 0], leaders)

    def leaders_of(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._first[tokens]

    def tensor(self, ids: list | np.ndarray) -> torch.Tensor:
        return torch.tensor(ids, dtype=torch.long).to(self.device, non_blocking=self.device.type == "cuda")


def positions(keys: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """Where each key first stands in `among`, or len(among) if it does not."""
    known, first = np.unique(among.cpu().numpy(), return_index=True)
    wanted = keys.cpu().numpy()
    at = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return torch.from_numpy(np.where(known[at] == wanted, first[at], len(among))).to(keys.device)
