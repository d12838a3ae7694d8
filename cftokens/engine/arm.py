"""A world is a model and its settings. It turns requests into traces."""

import functools
import importlib.metadata
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from cftokens.backends.protocol import Model
from cftokens.backends.transformers.batch import Reader, Tokens
from cftokens.backends.transformers.network import explaining_memory
from cftokens.core.errors import Interrupted
from cftokens.core.names import Machine
from cftokens.core.prompt import Prompt
from cftokens.core.settings import Settings
from cftokens.core.trace import FORMAT, NOISE_VERSION, Step, Trace
from cftokens.engine import noise_source as couplings
from cftokens.engine.decoders import plain, power, speculative
from cftokens.engine.drafts import rejection
from cftokens.engine.drafts.choice import Drafter
from cftokens.engine.drafts.logit_cache import Foresight
from cftokens.engine.drafts.sources import FactualDraft
from cftokens.engine.row import Row
from cftokens.engine.text import Ending, Writer
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.race import Sampler

#: Enough losers that the other world's token is usually among them.
RIVALS = 9


@dataclass(frozen=True)
class Request:
    """One text to generate. Only a request on its own may use the fields after `seed`."""

    prompt: Prompt
    prompt_ids: Tokens
    seed: int
    #: The tokens that the text must begin with, each with its noise index.
    forced: Sequence[tuple[int, int]] = ()
    #: The noise index of the first sampled token.
    start: int = 0
    origin: Trace | None = None
    #: The noise inherited from `origin`.
    coupling: Coupling | None = None
    #: The tokens that are likely to come, by noise index.
    expected: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Listener:
    text: Callable[[str], object] | None = None
    proposal: Callable[[power.Proposal], object] | None = None


class World:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        machine: Machine,
        draft: Any = None,
        rivals: int = RIVALS,
        joint_fingerprint: str | None = None,
    ) -> None:
        self.model, self.settings = model.under(settings.coupling), settings
        self.sampler = Sampler(model.columns, settings, rivals)
        self._joint = couplings.joint_for(settings, machine, joint_fingerprint)
        self._joint_fingerprint = self._joint.fingerprint if self._joint else None
        self.fresh_noise = couplings.fresh(model, settings.coupling, self._joint)
        self._drafter = Drafter(draft or settings.draft, model, settings, machine) if settings.draft else None

    def request(self, prompt: Prompt, seed: int | None = None) -> Request:
        return Request(prompt, self.model.encode(prompt), self.settings.seed if seed is None else seed)

    def noise(self, request: Request) -> Coupling:
        return request.coupling.onto(self.model.columns.keys) if request.coupling else self.fresh_noise(request.seed)

    def generate_one(self, request: Request, listener: Listener | None = None) -> Trace:
        listener, started = listener or Listener(), time.perf_counter()
        row, writer = self.row(request), self.writer(request.prompt)
        streams = listener.text if self.settings.decoder != "power" else None  # a chain rewrites its text
        try:
            for event in self._decode([request], [row]):
                if event and listener.proposal:
                    listener.proposal(event)
                if streams and not row.finish_reason:
                    writer.write(row.steps)
                    if news := writer.news():
                        streams(news)
            trace = self.trace(request, row.steps, row.finish_reason or "length", _stats(row, started), writer)
            if listener.text and (news := writer.news()):
                listener.text(news)
        except KeyboardInterrupt:
            raise Interrupted(self.trace(request, row.steps, "interrupted", _stats(row, started))) from None
        return trace

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Trace]]:
        """Each request's place and trace, as it finishes."""
        if self.settings.decoder == "power":  # chains cut at different places, so a batch would save nothing
            yield from enumerate(map(self.generate_one, requests))
            return
        started, rows = time.perf_counter(), [self.row(request) for request in requests]
        waiting = dict(enumerate(rows))
        for _ in self._decode(requests, rows):
            for number, row in list(waiting.items()):
                if row.finish_reason:
                    del waiting[number]
                    yield number, self.trace(requests[number], row.steps, row.finish_reason, _stats(row, started))

    def writer(self, prompt: Prompt) -> Writer:
        return Writer(self.model.table, self.settings.stop, self.model.strips_space(prompt))

    def trace(
        self, request: Request, steps: list[Step], reason: str, stats: dict[str, Any], writer: Writer | None = None
    ) -> Trace:
        writer = writer or self.writer(request.prompt)
        writer.write(steps)
        writer.close(reason)
        draft = self._drafter.model if self._drafter else None
        return Trace(
            format=FORMAT,
            text=writer.text,
            finish_reason=reason,
            seed=request.seed,
            model=self.model.info,
            prompt=request.prompt,
            settings=replace(self.settings, seed=request.seed),
            noise_version=NOISE_VERSION,
            versions=dict(_versions()),
            stats=stats,
            prompt_token_ids=list(request.prompt_ids),
            token_ids=[step.token_id for step in writer.steps],
            steps=writer.steps,
            start=request.start,
            origin=request.origin,
            joint_vocabulary=self._joint_fingerprint,
            draft=draft.info if draft else None,
        )

    def row(self, request: Request) -> Row:
        model, settings = self.model, self.settings
        room = model.room(request.prompt_ids)
        ending = Ending(model.table, settings.stop, model.strips_space(request.prompt), settings.max_new_tokens, room)
        limit = min(settings.max_new_tokens, room)
        return Row(self.noise(request), ending, limit, offset=request.start - len(request.forced))

    def _decode(self, requests: Sequence[Request], rows: list[Row]) -> Iterator[power.Proposal | None]:
        """Runs the decoder. The caller's own code, between rounds, is outside inference mode."""
        rounds, done = self._rounds(requests, rows), object()
        while True:
            with torch.inference_mode(), explaining_memory("Try a shorter text, or a smaller or :4bit model."):
                event: Any = next(rounds, done)
            if event is done:
                return
            yield event

    def _rounds(self, requests: Sequence[Request], rows: list[Row]) -> Iterator[power.Proposal | None]:
        prompt_ids, first = [request.prompt_ids for request in requests], requests[0]
        reader = self.model.reader(prompt_ids)
        # Unasked, we guess ahead only where that is cheap to undo and cannot change a token.
        may_guess = self.model.steady and self.model.network.rewinds
        if first.forced:
            self._force(reader, first, rows[0])
            yield None
        if self.settings.decoder == "power":
            yield from power.Chain(
                Foresight(reader, rows[0].limit) if may_guess else reader, self.sampler, rows[0]
            ).run()
        elif self._drafter:
            draft = self._drafter.for_rows([request.prompt for request in requests], prompt_ids)
            rule = rejection.rule if self._drafter.rejects else speculative.coupled
            yield from speculative.decode(reader, self.sampler, rows, draft, rule)
        elif first.expected and may_guess:
            factual = FactualDraft(first.expected, first.start)
            yield from speculative.decode(reader, self.sampler, rows, factual, speculative.coupled)
        else:
            yield from plain.decode(reader, self.sampler, rows)

    def _force(self, reader: Reader, request: Request, row: Row) -> None:
        tokens = [token for token, _ in request.forced]
        scan = self.model.scan(request.prompt_ids, tokens, not self.model.steady, reader)
        for logits, (token, index) in zip(scan, request.forced, strict=True):
            row.push(self.sampler.force(logits, token, index))


def _stats(row: Row, started: float) -> dict[str, Any]:
    stats = {"seconds": round(time.perf_counter() - started, 4), **row.stats}
    if "rounds" in stats:
        stats["tokens_per_round"] = round(sum(not step.forced for step in row.steps) / stats["rounds"], 3)
    return stats


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for name in ("cftokens", "torch", "transformers", "tokenizers", "bitsandbytes"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
