"""Each arm's texts under the other arm's law, by teacher forcing. What is found is kept, so it needs a model once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from cftokens.backends.protocol import Model, Tokens
from cftokens.core.prompt import Prompt
from cftokens.core.serialization import from_data
from cftokens.engine.arm import Arm, Request
from cftokens.engine.teacher_forcing import audit, audit_request, pick_of, teacher_force
from cftokens.evaluation.estimators import Likelihoods
from cftokens.runs.runner import Runner
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import parts_of
from cftokens.scoring.ledger import Ledger, key_of

_TEXTS_AT_ONCE = 64
_MIXED_IN = 1e-6
_CERTAIN = 0.99
_END = -1  # any stop token

Row = dict[str, Any]


def obstacle(first: Runner, other: Runner) -> str | None:
    """Why two arms cannot score each other's texts."""
    a, b = first.file.row(0), other.file.row(0)
    if a["model"]["vocabulary"] != b["model"]["vocabulary"]:
        return "the arms have different tokenizers"
    if "power" in (a["settings"]["decoder"], b["settings"]["decoder"]):
        return "the law of a power-sampled text cannot be computed"
    if a["settings"]["stop"] != b["settings"]["stop"] or a["prompt"]["raw"] != b["prompt"]["raw"]:
        return "the arms differ in --stop or --raw, so the same tokens can make different texts"
    if any(item.later for runner in (first, other) for item in runner.plan.items):
        return "the prompts have several turns"
    if any(_opening(first, number) != _opening(other, number) for number in range(len(first.plan.items))):
        return "one arm's prompt opens a thought, so the same tokens make different replies"
    return None


def _opening(runner: Runner, number: int) -> bool:
    return runner.file.row(number * runner.plan.samples)["stats"].get("opens_in_thought", False)


@dataclass
class _Reading:
    """One text of one prompt under one arm's law."""

    key: str
    prompt_ids: Tokens
    row: Row
    #: The arm's own row, if it wrote this text too.
    own: Row | None = None
    #: The seeds under whose step noise the arm's picks are wanted.
    picks: dict[int, list[int]] = field(default_factory=dict)
    #: Those picks, where a row of its own has them.
    noted: dict[int, Tokens] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list)


class CrossScorer:
    def __init__(self, ledger: Ledger, first: Runner) -> None:
        self._ledger, self._first = ledger, first

    def missing(self, reader: Runner, writers: Sequence[Runner]) -> Iterator[_Reading]:
        """What `reader` has yet to say of its own texts and of the writers'. A text that repeats is read once."""
        for number in range(len(reader.plan.items)):
            own = self._rows(reader, number)
            law, readings = _law(reader, own), dict[str, _Reading]()
            for writer in (reader, *writers):
                for row in own if writer is reader else self._rows(writer, number):
                    key = _text_key(law, row)
                    first_seen = _Reading(key, own[0]["prompt_token_ids"], row, row if writer is reader else None)
                    reading = readings.setdefault(key, first_seen)
                    if writer is reader and (picks := _step_picks(row)):
                        reading.noted[row["seed"]] = picks
                    if writer is self._first and key_of(key, row["seed"]) not in self._ledger:
                        reading.picks[row["seed"]] = []
            yield from (one for one in readings.values() if one.picks or one.key not in self._ledger)

    @torch.inference_mode()
    def read(self, arm: Arm, readings: Iterator[_Reading]) -> Iterator[int]:
        """Fill the ledger, and yield how many readings are done."""
        done = 0
        while some := list(islice(readings, _TEXTS_AT_ONCE)):
            unknown = [one for one in some if not _take_from_record(arm, one)]
            texts = [(one.prompt_ids, _tokens(arm.model, one.row)[: arm.model.room(one.prompt_ids)]) for one in unknown]
            (_audit if arm.model.own_loop_rows else _teacher_force)(arm, unknown, texts)
            for one in some:
                logprobs = _recorded(arm, one) or one.logprobs
                rounded = [None if value == -math.inf else round(value, 7) for value in logprobs]
                self._ledger[one.key] = [_ends_there(arm, one), rounded]
                for seed, picks in one.picks.items():
                    self._ledger[key_of(one.key, seed)] = picks
            yield (done := done + len(some))

    def likelihoods(self, other: Runner) -> Likelihoods:
        first, a, b = self._first, self._first.plan.settings, other.plan.settings
        table = np.zeros((7, len(first.plan.items), first.plan.samples))
        mixed_in = _MIXED_IN if a.filters or b.filters else 0
        for number in range(len(first.plan.items)):
            xs, ys = self._rows(first, number), self._rows(other, number)
            laws = _law(first, xs), _law(other, ys)
            for sample, (x, y) in enumerate(zip(xs, ys, strict=True)):
                (p_x, p), (q_x, q) = (self._logprobs(_text_key(law, x)) for law in laws)
                (p_y, _), (q_y, _) = (self._logprobs(_text_key(law, y)) for law in laws)
                picks = [self._ledger[key_of(_text_key(law, x), x["seed"])] for law in laws]
                p = p[: len(q)]  # the other arm's context may end sooner
                with np.errstate(divide="ignore", over="ignore"):
                    ratios = (1 - mixed_in) * np.exp(q - p) + mixed_in
                    log_ratios = np.log(ratios) if mixed_in else q - p
                weights = math.tanh((q_x - p_x) / 2), math.tanh((q_y - p_y) / 2)
                flips = np.not_equal(picks[0][: len(p)], picks[1]).sum()
                table[:, number, sample] = *weights, -log_ratios.sum(), (ratios - 1).sum(), flips, len(p), p_x
        infos = [runner.file.row(0)["model"] for runner in (first, other)]
        is_fine = all(info["dtype"] == "float32" and info["quantization"] != "8bit" for info in infos)
        x_weights, y_weights, log_ratio, control, flips, tokens, own = table
        return Likelihoods(
            weights=np.stack([x_weights, y_weights]),
            log_ratio=log_ratio if a.temperature and b.temperature else None,
            control=None if a.filters else control,
            flips=flips,
            tokens=tokens,
            rounding=1e-3 if is_fine else 0.02,
            certain=float((own > math.log(_CERTAIN)).mean()),
        )

    def _logprobs(self, key: str) -> tuple[float, np.ndarray]:
        """Of the whole text, which the arm must also end there, and of each token."""
        ends, values = self._ledger[key]
        logprobs = np.array([-math.inf if value is None else value for value in values])
        return float(logprobs.sum()) if ends else -math.inf, logprobs

    def _rows(self, runner: Runner, number: int) -> list[Row]:
        samples = runner.plan.samples
        return [runner.file.row(number * samples + sample) for sample in range(samples)]


def _law(runner: Runner, own: list[Row]) -> str:
    """What decides an arm's law for a prompt. The probabilities that it gave stand for any hooks."""
    row = own[0]
    chances = [step["logprob"] for step in row["steps"]]
    return key_of(runner.file.path.name, row["model"], row["settings"], row["prompt_token_ids"], chances)


def _text_key(law: str, row: Row) -> str:
    stopped = row["finish_reason"] == "stop"
    return key_of(law, row["token_ids"][: -1 if stopped else None], stopped)


def _tokens(model: Model, row: Row) -> Tokens:
    """A text that stopped did so with any of the model's stop tokens."""
    stops = sorted(token for token in model.table.stop_ids if token < model.columns.width)
    return row["token_ids"][:-1] + stops[:1] if row["finish_reason"] == "stop" and stops else row["token_ids"]


def _entry(model: Model, token: int) -> int:
    return _END if token in model.table.stop_ids else model.columns.leader(token)


def _recorded(arm: Arm, reading: _Reading) -> list[float] | None:
    """The log-probabilities that wrote the text. A step records its entry's, which is its id's unless it has twins."""
    if not (own := reading.own):
        return None
    if not arm.settings.temperature:
        return [0.0] * len(own["steps"])
    inner = (token for token in own["token_ids"] if token not in arm.model.table.stop_ids)
    if any(arm.model.columns.leader(token) in arm.model.columns.twins for token in inner):
        return None
    return [step["logprob"] for step in own["steps"]]


def _step_picks(row: Row) -> Tokens | None:
    """Under `step` noise, an arm's picks on its own text are that text."""
    is_step = (row["settings"]["coupling"], row["settings"]["accept"]) == ("step", "coupled")
    return row["token_ids"] if is_step else row["stats"].get("step_picks")


def _take_from_record(arm: Arm, reading: _Reading) -> bool:
    """Whether no pass is needed."""
    if not _recorded(arm, reading) or reading.picks.keys() - reading.noted.keys():
        return False
    reading.picks = {seed: [_entry(arm.model, token) for token in reading.noted[seed]] for seed in reading.picks}
    return True


def _audit(arm: Arm, readings: list[_Reading], texts: list[tuple[Tokens, Tokens]]) -> None:
    """Through the race of the backend's own loop, so these are the probabilities that it samples from."""
    wanted = [(one, text, seed) for one, text in zip(readings, texts, strict=True) for seed in one.picks or [0]]
    requests = [audit_request(ids, arm.settings, seed, [*zip(tokens, count())]) for _, (ids, tokens), seed in wanted]
    for (reading, _, seed), steps in zip(wanted, audit(arm.model, requests), strict=True):
        if reading.picks:
            reading.picks[seed] = [_entry(arm.model, pick_of(step)) for step in steps]
        if arm.settings.temperature:
            reading.logprobs = [-math.inf if step.logprob is None else step.logprob for step in steps]
        else:
            reading.logprobs = [0 if pick_of(step) == step.token_id else -math.inf for step in steps]


def _teacher_force(arm: Arm, readings: list[_Reading], texts: list[tuple[Tokens, Tokens]]) -> None:
    for number, block in teacher_force(arm.model, texts, settings=arm.settings):
        _take_logits(arm, readings[number], texts[number][1], block)


def _take_logits(arm: Arm, reading: _Reading, tokens: Tokens, block: torch.Tensor) -> None:
    model, columns = arm.model, arm.model.columns
    for part in parts_of(block):
        p = distribution(block[part], arm.settings)
        indices = range(len(reading.logprobs), len(reading.logprobs) + len(p))
        for seed, picks in reading.picks.items():
            steps = arm.sampler.race(p, [StepCoupling(seed, columns.keys)] * len(p), indices)
            picks += [_entry(model, step.token_id) for step in steps]
        if not arm.settings.temperature:
            p = torch.zeros_like(p).scatter_(1, p.argmax(1, keepdim=True), 1)
        own = [tokens[index] for index in indices]
        chances = p.gather(1, columns.tensor(own)[:, None])[:, 0]
        if own[-1] in model.table.stop_ids:
            chances[-1] = columns.merged(p[-1:])[0, columns.leader(own[-1])]
        reading.logprobs += chances.log().tolist()


def _ends_there(arm: Arm, reading: _Reading) -> bool:
    """Whether the arm would end the text at its last token, and no sooner."""
    tokens, stop_ids = _tokens(arm.model, reading.row), arm.model.table.stop_ids
    prompt = from_data(Prompt, reading.row["prompt"])
    ending = Request(arm, prompt, reading.prompt_ids, 0).ending()
    fits = len(tokens) <= min(ending.max_new_tokens, ending.room)
    reason = ending(tokens) if fits and stop_ids.isdisjoint(tokens[:-1]) else None
    return reason is not None and (reason == "stop") == (reading.row["finish_reason"] == "stop")
