"""How far to draft: for as long as the next guess is expected to save more time than it costs."""

import bisect
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from cftokens.engine.row import Guess, Row

# Guesses are sorted by confidence: a draft model's winning margin, or the length of a lookup's match.
_EDGES = (0.3, 0.8, 1.5, 2.5, 4, 7)
#: The chance that a guess of each kind stands, before any has been tried.
MODEL_PRIOR = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
COUNTING_PRIOR = (0.05, 0.05, 0.1, 0.3, 0.5, 0.75, 0.9)
_POSITION_COST = 0.08  # of one more position in a pass, until it is measured
_DEEPEST = 24
_MEMORY = 0.98


Guesses = Mapping[Row, Sequence[Guess]]


class Lookahead:
    """A fixed number of guesses a round."""

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def wanted(self, guesses: Guesses, coming: Mapping[Row, float] | None = None) -> list[Row]:
        """The rows that should guess once more. `coming` is that guess's confidence, where it is known."""
        return [row for row, made in guesses.items() if len(made) < self.depth]

    def drafted(self, seconds: float) -> None:
        """Take note of the time that one step of the draft took."""

    def learn(self, guesses: Guesses, accepted: Mapping[Row, int], seconds: float) -> None:
        """Take note of a round: how many guesses stood, and how long the target took."""


class _Record:
    """How often guesses of each confidence have stood of late."""

    def __init__(self, prior: Sequence[float]) -> None:
        self._prior = prior
        self._stood, self._tried = [0.0] * len(prior), [0.0] * len(prior)

    def chance(self, confidence: float | None) -> float:
        """For a guess whose confidence is not yet known, the chance of any guess."""
        if confidence is None:
            return (sum(self._stood) + 3 * self._prior[-3]) / (sum(self._tried) + 3)
        # A draft that has let us down at one confidence is trusted less at all of them.
        expected = sum(chance * tried for chance, tried in zip(self._prior, self._tried, strict=True))
        trust = min((sum(self._stood) + 1) / (expected + 1), 1)
        kind = bisect.bisect(_EDGES, confidence)
        return (self._stood[kind] + 3 * trust * self._prior[kind]) / (self._tried[kind] + 3)

    def add(self, confidence: float, stood: bool) -> None:
        kind = bisect.bisect(_EDGES, confidence)
        self._stood[kind] = self._stood[kind] * _MEMORY + stood
        self._tried[kind] = self._tried[kind] * _MEMORY + 1


class AutoLookahead(Lookahead):
    """Costs are in units of one plain step of the target.

    Where the text depends on the lookahead, as under rejection, it must be `repeatable`: then no
    clock is read, and each row goes by its own record alone.
    """

    def __init__(self, prior: Sequence[float], draft_cost: float, repeatable: bool = False) -> None:
        super().__init__(_DEEPEST)
        self._draft_cost, self._position_cost, self._repeatable = draft_cost, _POSITION_COST, repeatable
        self._records: dict[Row | None, _Record] = defaultdict(lambda: _Record(prior))
        self._idle: dict[Row, int] = defaultdict(int)  # rounds since a row last guessed
        self._patience: dict[Row, int] = defaultdict(lambda: 16)
        self._draft_times: deque[float] = deque(maxlen=9)
        self._rounds: deque[tuple[int, float]] = deque(maxlen=24)

    def wanted(self, guesses: Guesses, coming: Mapping[Row, float] | None = None) -> list[Row]:
        cost = self._draft_cost + self._position_cost
        profits = {}
        for row in super().wanted(guesses):
            record = self._record(row)
            chance = record.chance(coming[row] if coming else None)
            for guess in guesses[row]:
                chance *= record.chance(guess.confidence)
            # A draft that was given up is tried again now and then, ever more rarely.
            probing = not guesses[row] and self._idle[row] >= self._patience[row]
            profits[row] = 1 if probing else chance - cost
        if self._repeatable:
            return [row for row, profit in profits.items() if profit > 0]
        # A batch pays for a position in every row or in none.
        idle_rows = len(self._idle.keys() - guesses.keys()) if coming else 0
        return list(profits) if sum(profits.values()) > idle_rows * cost else []

    def drafted(self, seconds: float) -> None:
        self._draft_times.append(seconds)

    def learn(self, guesses: Guesses, accepted: Mapping[Row, int], seconds: float) -> None:
        for row, made in guesses.items():
            for at, guess in enumerate(made[: accepted[row] + 1]):
                self._record(row).add(guess.confidence, at < accepted[row])
            if made and self._idle[row] >= self._patience[row]:
                self._patience[row] *= 2
        for gone in self._idle.keys() - guesses.keys():
            self._records.pop(gone, None)
            self._patience.pop(gone, None)
        self._idle = defaultdict(int, {row: 0 if made else self._idle[row] + 1 for row, made in guesses.items()})
        self._rounds.append((max(map(len, guesses.values())), seconds))
        if not self._repeatable and len(self._rounds) > 3:
            self._measure()

    def _record(self, row: Row) -> _Record:
        return self._records[row if self._repeatable else None]

    def _measure(self) -> None:
        """Fit seconds = step * (1 + position cost * depth) by medians, which a prefill or a stall cannot sway."""
        slopes = [(t - u) / (d - e) for d, t in self._rounds for e, u in self._rounds if d > e]
        step = statistics.median(t / (1 + self._position_cost * d) for d, t in self._rounds)
        if len(slopes) >= 12:
            measured = min(max(statistics.median(slopes) / step, 0.01), 1)
            self._position_cost += (measured - self._position_cost) / 4
        if len(self._draft_times) >= 3:
            self._draft_cost = statistics.median(self._draft_times) / step
