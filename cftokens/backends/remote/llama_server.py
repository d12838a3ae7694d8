"""llama-server with our noise. It is asked for one step's likeliest tokens at a time, and we race them."""

from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from cftokens.backends.protocol import Batch, LoopRequest, Model, OwnLoop, Texts, Tokens
from cftokens.backends.remote.deployment import Deployment
from cftokens.backends.remote.llama_routes import Answer, LlamaRoutes, ServerTokenizer
from cftokens.base.background import in_background
from cftokens.base.errors import Error, Note, warn
from cftokens.records.trace import Rival, Step
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.sampling.partial_race import PartialRace
from cftokens.sampling.race import Sampler
from cftokens.text.table import TokenTable

#: How many tokens a step asks for at first, and how many times as many each further request asks for.
FIRST_COUNT = 256
GROWTH = 8
#: Another client may take a slot now and then. After so many times, it is the server's habit.
_LOST_CACHES = 4
#: The engine looks after its other work this often.
_WAIT_SECONDS = 0.05


class LlamaServerModel(Model):
    has_encoder, takes_rows, rolls_back, batch_invariant = False, True, False, False
    own_loop_rows = 1  # --batch-size and the server's slots say how many are under way

    def __init__(self, deployment: Deployment) -> None:
        assert deployment.properties and deployment.listed.meta and deployment.context
        self.routes = LlamaRoutes(deployment)
        tokenizer = ServerTokenizer(self.routes, deployment)
        self.table = TokenTable(tokenizer, tokenizer.stop_ids, speller=tokenizer)
        self.columns = LogitColumns(self.table, tokenizer.width, torch.device("cpu"))
        self.context = deployment.context - 1  # the server needs a place for the token that it picks
        self.slots = deployment.properties.total_slots
        self.keeps_tokens = self.slots == 1
        self._lost_caches = 0
        self.size = deployment.listed.meta.get("n_params", 0)
        bits = 8 * deployment.listed.meta.get("size", 0) / max(self.size, 1)
        self.info = deployment.info(self.table.fingerprint, f"{bits:.1f} bits" if 0 < bits < 15 else None)

    def batch(self) -> Batch:
        return _AllLogits(self)

    def own_loop(self) -> OwnLoop:
        return _Loop(self)

    def invariant(self) -> Self:
        return self

    def note_lost_cache(self) -> None:
        """Slots that share one cache are cleared while they are idle, and ours are idle between any two tokens."""
        self._lost_caches += 1
        if self._lost_caches == _LOST_CACHES and self.slots > 1:
            warn(
                f"{self.info.label} clears its idle slots, so it is given one text at a time. To use all"
                f" {self.slots}, start llama-server with `-np {self.slots}`.",
                Note,
            )
            self.slots = 1

    def ask(self, prompt: Tokens, tokens: Tokens, count: int, slot: int, wanted: int | None = None) -> Answer:
        """With one slot, a text's prompt is read afresh. Its logits then do not depend on what came before."""
        is_whole = wanted is not None and self.table.label(wanted).encode() == self.table.pieces[wanted]
        pick = wanted if wanted is not None and is_whole else self.table.tokenizer.eos_token_id
        return self.routes.step(prompt + tokens, count, pick, slot, uses_cache=bool(tokens) or not self.keeps_tokens)


class _Text:
    """A text that has one of the server's slots. It keeps that slot, whose cache holds its tokens."""

    def __init__(self, model: LlamaServerModel, request: LoopRequest, slot: int) -> None:
        self.slot = slot
        self.answer: Future[Answer] | None = None
        self._model = model
        self._request = request
        self._sampler = Sampler(model.columns, request.settings, request.rivals)
        self._noise = StepCoupling(request.seed, model.columns.keys)
        self._tokens: Tokens = []
        self._count = self._first_count = max(FIRST_COUNT, request.settings.top_k + 1)

    def ask(self) -> None:
        forced, _ = self._next()
        ask = partial(self._model.ask, self._request.prompt, self._tokens, self._count, self.slot, forced)
        self.answer = in_background(ask)

    def step(self) -> Step | None:
        """From the answer that has come. None if that leaves the step in doubt, so that more must be asked for."""
        assert self.answer
        (likeliest, picked, read), self.answer = self.answer.result(), None
        if self._tokens and read > len(self._tokens) + 1:
            self._model.note_lost_cache()
        request, width = self._request, self._model.columns.width
        if len(likeliest) < min(self._count, width):
            raise Error(f"{self._model.info.label} gives too few probabilities for our noise. Use --coupling server.")
        adjust = request.adjust and partial(request.adjust, self._tokens)
        seen = {one.id: one.logprob for one in (picked, *likeliest)}
        race = PartialRace(self._sampler, seen, likeliest[-1].logprob, adjust)
        forced, index = self._next()
        if forced is None:
            step = race.winner(self._noise, index)
        else:
            step = race.audited(forced, self._noise, index) if request.audits else race.forced(forced, index)
        if step is None:
            self._count *= GROWTH
            return None
        label = self._model.table.label
        top = (Rival(one.id, label(one.id), one.logprob, None) for one in likeliest[: request.settings.top_logprobs])
        step = replace(step, top_logprobs=tuple(top))
        self._tokens = [*self._tokens, step.token_id]
        self._count = self._first_count
        return step

    def _next(self) -> tuple[int | None, int]:
        """The next step's token if it is forced, and its noise index."""
        forced, at = self._request.forced, len(self._tokens)
        return forced[at] if at < len(forced) else (None, self._request.start + at - len(forced))


class _Loop:
    def __init__(self, model: LlamaServerModel) -> None:
        self._model = model
        self._texts: dict[Any, _Text] = {}

    def steps(self, requests: Mapping[Any, LoopRequest]) -> Iterator[tuple[Any, Step]]:
        self._texts = {key: text for key, text in self._texts.items() if key in requests}
        free = sorted(set(range(self._model.slots)) - {text.slot for text in self._texts.values()})
        for key, slot in zip((key for key in requests if key not in self._texts), free, strict=False):
            self._texts[key] = _Text(self._model, requests[key], slot)
        for text in list(self._texts.values())[: self._model.slots]:
            if text.answer is None:
                text.ask()
        wait([text.answer for text in self._texts.values() if text.answer], _WAIT_SECONDS, FIRST_COMPLETED)
        for key, text in self._texts.items():
            if text.answer and text.answer.done() and (step := text.step()):
                yield key, step


class _AllLogits:
    """All log-probabilities, by a request for each position. That is slow, and only judges and `explain` need it."""

    def __init__(self, model: LlamaServerModel) -> None:
        self._model = model

    def logits(self, texts: Texts) -> torch.Tensor:
        return torch.cat([block for _, block in self.read(texts)])

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        columns = self._model.columns
        for key, text in texts.items():
            for length in range(len(text.tokens) - text.last + 1, len(text.tokens) + 1):
                seen = self._model.ask(text.prompt, text.tokens[:length], columns.width, slot=0).likeliest
                logits = torch.full((1, columns.width), -torch.inf)
                logits[0, [one.id for one in seen]] = torch.tensor([one.logprob for one in seen])
                yield key, logits.index_fill_(1, columns.unused_ids, -torch.inf)
