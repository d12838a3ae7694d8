"""One text in the making. It owns all that decides it, so any rows of one model can share a pass."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from cftokens.backends.protocol import Model, Reply, Text, Tokens
from cftokens.engine.overruling import FreeStep, free_steps, with_ruling
from cftokens.engine.processors.base import Processor
from cftokens.engine.processors.masks import Masks
from cftokens.records.trace import Step
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.race import Sampler
from cftokens.text.prompt import Prompt


@dataclass(frozen=True)
class Guess:
    token: int
    confidence: float
    #: What the token was drawn from, if the rule needs it. None where it was not drawn.
    distribution: torch.Tensor | None = None


class Draft(Protocol):
    """Many rows may have the same one, which then guesses for them together."""

    def propose(self, rows: Sequence["Row"]) -> dict["Row", list[Guess]]:
        """Guesses for each row. They leave room for one more token, the bonus."""

    def learn(self, guesses: Mapping["Row", list[Guess]], accepted: Mapping["Row", int], seconds: float) -> None:
        """Take note of a round: how many guesses stood, and how long the target took."""


@dataclass(eq=False)
class Row:
    model: Model
    #: It holds the row's settings.
    sampler: Sampler
    coupling: Coupling
    prompt: Prompt
    prompt_ids: Tokens
    #: Why the text cannot go on after these tokens, or None if it can.
    ending: Callable[[Tokens], str | None]
    #: The most tokens that the row may hold.
    limit: int
    #: The tokens that it must begin with, each with its noise index.
    forced: Sequence[tuple[int, int]] = ()
    #: The noise index of the first sampled token.
    start: int = 0
    #: The module in `decoders/` that writes it, and what guesses for that.
    decoder: str = "plain"
    draft: Draft | None = None
    #: What its text does to its next logits, such as a penalty.
    processors: Sequence[Processor] = ()
    #: Gets whatever a decoder has to tell besides tokens.
    report: Callable[[Any], object] | None = None
    #: If they are wanted: the tokens that `step` noise would have picked along this text.
    step_picks: Tokens | None = None
    #: For a server that gives whole replies: what else it is asked, and its answer once it has been asked.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    reply: Future[Reply] | None = None
    steps: list[Step] = field(default_factory=list)
    tokens: Tokens = field(default_factory=list)
    finish_reason: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)
    #: The processor of its constraint, if it has one.
    masks: Masks | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        for processor in self.processors:
            if isinstance(processor, Masks):
                self.masks = processor
                processor.start_noting()

    @property
    def text(self) -> Text:
        return Text(self.prompt_ids, self.tokens)

    @property
    def index(self) -> int:
        """Of the next step's noise."""
        return self.start + len(self.tokens) - len(self.forced)

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    def push(self, step: Step) -> None:
        self.steps.append(step)
        self.tokens.append(step.token_id)
        self.finish_reason = self.ending(self.tokens)

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.stats[name] = self.stats.get(name, 0) + amount


def sample(logits: torch.Tensor, rows: Sequence[Row]) -> list[Step]:
    """The next step of each row, under its own settings and noise. Rows with one sampler race together."""
    steps: dict[int, Step] = {}
    for sampler, places in places_by(rows, lambda row: row.sampler).items():
        own = logits if len(places) == len(rows) else logits[sampler.columns.tensor(places)]
        couplings, indices = [rows[at].coupling for at in places], [rows[at].index for at in places]
        free = without_constraint([rows[at] for at in places])
        chosen = sampler.sample(own, couplings, indices)
        if free:
            chosen = [with_ruling(step, one, sampler) for step, one in zip(chosen, free, strict=True)]
        steps.update(zip(places, chosen, strict=True))
    for at, row in enumerate(rows):
        if row.step_picks is not None:
            noise = StepCoupling(row.coupling.seed, row.coupling.keys)
            row.step_picks.append(row.sampler.sample(logits[at : at + 1], [noise], [row.index])[0].token_id)
    return [steps[at] for at in range(len(rows))]


def without_constraint(rows: Sequence[Row]) -> list[FreeStep]:
    """What the next steps would be without their masks, for rows with one sampler. Empty if they have no constraint."""
    masks = [row.masks.latest[len(row.tokens)] for row in rows if row.masks]
    if not masks:
        return []
    return free_steps(rows[0].sampler, masks, [row.coupling for row in rows], [row.index for row in rows])


def places_by(rows: Sequence[Row], key: Callable[[Row], Any]) -> dict[Any, list[int]]:
    places = defaultdict(list)
    for at, row in enumerate(rows):
        places[key(row)].append(at)
    return places
