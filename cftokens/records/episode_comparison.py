"""How two episodes differ."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cftokens.base.results import Viewable
from cftokens.options.settings import SERVER_NOISE
from cftokens.records.episode import Episode
from cftokens.records.trace import CUT_OFF, Trace


class CallPair(NamedTuple):
    """The numbers that one call has in two episodes. It is None in an episode that did not make the call."""

    factual: int | None
    counterfactual: int | None


@dataclass(frozen=True)
class EpisodeComparison(Viewable):
    factual: Episode
    counterfactual: Episode
    #: If the program did something else before anything had changed: the first such difference, as a sentence.
    unrepeatable: str | None = None

    @property
    def pairs(self) -> list[CallPair]:
        """The calls, lined up by their keys: the factual's in their order, and then those that it did not make."""
        numbers = {request.key: number for number, request in enumerate(self.counterfactual.requests)}
        pairs = []
        for number, request in enumerate(self.factual.requests):
            pairs.append(CallPair(number, numbers.pop(request.key, None)))
        return pairs + [CallPair(None, number) for number in numbers.values()]

    @property
    def first_call(self) -> int | None:
        """The first call whose reply differs, or that only one of the episodes made."""
        for pair in self.pairs:
            if self.differs(pair):
                return pair.counterfactual if pair.factual is None else pair.factual
        return None

    @property
    def kept_noise(self) -> list[int]:
        """The counterfactual's calls that had the noise of one of the factual's."""
        kept = []
        for pair in self.pairs:
            if pair.factual is not None and pair.counterfactual is not None:
                a, b = self.factual.calls[pair.factual], self.counterfactual.calls[pair.counterfactual]
                if a is b or (a.seed == b.seed and a.settings.coupling == b.settings.coupling != SERVER_NOISE):
                    kept.append(pair.counterfactual)
        return sorted(kept)

    @property
    def has_lost_noise(self) -> bool:
        """Whether a call got fresh noise, though one of the factual's, which it may stand for, was left over."""
        a, b = ({request.key for request in episode.requests} for episode in (self.factual, self.counterfactual))
        return bool({key.turn for key in a - b} & {key.turn for key in b - a})

    def differs(self, pair: CallPair) -> bool:
        if pair.factual is None or pair.counterfactual is None:
            return True
        return said(self.factual.calls[pair.factual]) != said(self.counterfactual.calls[pair.counterfactual])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"first_call": self.first_call, "kept_noise": self.kept_noise}


def said(trace: Trace) -> tuple[str | None, str, bool]:
    """All that a program learns of a call's text: the thinking, the reply, and whether it was cut off."""
    return trace.reasoning, trace.reply, trace.finish_reason in CUT_OFF
