"""Taking each part out of a prompt: how much less likely is the text then, and what is written instead?"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

from cftokens.attribution import prompt_parts
from cftokens.attribution.prompt_parts import Part
from cftokens.attribution.prompt_results import ExplainedPart, PromptExplanation
from cftokens.backends.protocol import Batch, Model
from cftokens.base.errors import InputError
from cftokens.engine.arm import Arm, Request
from cftokens.engine.edits import Edit
from cftokens.engine.generation import generate
from cftokens.engine.scoring import GivenText, score
from cftokens.records.trace import Trace
from cftokens.sampling.coupling import Coupling

#: The most parts without a budget, and with any budget.
_USUAL_PARTS = 64
_MOST_PARTS = 256
#: The parts share one batch, unless their texts have more tokens than this between them.
_TOKENS_IN_A_BATCH = 32_768
#: What a token counts for if its probability rounds to 0. JSON has no infinity.
_LEAST_LOGPROB = -100.0


class PromptAttribution:
    """`arm` is the trace's own. `noise` is what its first sampled token met, if its seed does not give that."""

    def __init__(
        self,
        trace: Trace,
        arm: Arm,
        noise: Coupling | None,
        score: Callable[[Trace], float] | None,
        budget: int | None,
    ) -> None:
        self._trace = trace
        self._noise = noise
        self._scorer = score
        self._score = score(trace) if score else None
        self._sentences = prompt_parts.sentences_of(trace.prompt)
        self.parts = prompt_parts.group(self._sentences, _most_parts(trace, budget))
        limit = trace.limit
        if budget is not None:
            limit = min(limit, trace.forced + budget // len(self.parts))
        self._arm = copy.copy(arm)
        self._arm.settings = replace(arm.settings, max_new_tokens=limit)
        self._requests = [self._request_without(part) for part in self.parts]
        self._drops: dict[int, float] = {}
        self._counterfactuals: dict[int, Trace] = {}

    def work(self) -> Iterator[int]:
        """Yields how much is done. Each part counts twice: once it is scored, and once its text is written."""
        trace = self._trace
        whole = Request(self._arm, trace.prompt, trace.prompt_token_ids, trace.seed)
        size = max(_TOKENS_IN_A_BATCH // (len(trace.prompt_token_ids) + len(trace.steps)), 1)
        for first in range(0, len(self.parts), size):
            yield from self._work_on(whole, first, self._requests[first : first + size])

    def result(self) -> PromptExplanation:
        """After Ctrl-C, it holds what was found so far."""
        parts = sorted(map(self._explained, self._drops), key=lambda part: (-part.logprob_drop, part.part))
        tokens = sum(len(one.steps) - one.forced for one in self._counterfactuals.values())
        return PromptExplanation(self._score, tuple(parts), len(self._sentences), tokens, self._trace, len(self.parts))

    def _work_on(self, whole: Request, first: int, requests: list[Request]) -> Iterator[int]:
        """The new texts are written in the batch that scored the old one, so each prompt is read only once."""
        model = self._arm.model
        batch = model.batch()
        reader = model.with_batch(lambda: batch)
        logprobs = {}
        for number, logprob in self._logprobs(reader, [*requests, whole]):
            logprobs[number] = logprob
            yield 2 * first + len(logprobs) - 1
        for number in range(len(requests)):
            self._drops[first + number] = logprobs[len(requests)] - logprobs[number]

        arm = copy.copy(self._arm)
        arm.model = _beginning_with(batch, model)
        for number, trace in generate([replace(request, arm=arm) for request in requests], len(requests)):
            self._counterfactuals[first + number] = trace
            yield len(self._drops) + len(self._counterfactuals)

    def _request_without(self, part: Part) -> Request:
        trace = self._trace
        try:
            request = self._arm.request(prompt_parts.without(trace.prompt, part, drops_empty=True), trace.seed)
        except InputError:  # many chat templates insist that the roles take turns
            request = self._arm.request(prompt_parts.without(trace.prompt, part, drops_empty=False), trace.seed)
        edit = Edit.of(trace)  # an edited text keeps its edit
        return replace(
            request,
            forced=edit.forced(self._arm.model, request.prompt),
            forced_length=len(edit.forced_text),
            start=trace.start,
            inherited=self._noise,
        )

    def _logprobs(self, model: Model, requests: list[Request]) -> Iterator[tuple[int, float]]:
        """Each request's number, and the log probability of the text's sampled tokens after that request's prompt.

        Top-k, top-p and min-p are left out. With them, one token outside a filter would make the drop infinite.
        """
        trace = self._trace
        settings = replace(trace.settings, temperature=trace.settings.temperature or 1, top_k=0, top_p=1, min_p=0)
        texts = [GivenText(request.prompt, request.prompt_ids, trace.token_ids) for request in requests]
        for number, scored in score(model, settings, texts):
            yield number, sum(max(logprob, _LEAST_LOGPROB) for logprob in scored.logprobs[trace.forced :])

    def _explained(self, number: int) -> ExplainedPart:
        part = self.parts[number]
        text = prompt_parts.text_of(self._trace.prompt, part)
        explained = ExplainedPart(number, part[0].message, text, self._drops[number])
        counterfactual = self._counterfactuals.get(number)
        if counterfactual is None:
            return explained
        has_less_room = self._arm.settings.max_new_tokens != self._trace.limit
        cut_off = has_less_room and counterfactual.finish_reason == "length"
        effect = None
        if self._scorer and self._score is not None and not cut_off:
            effect = self._score - self._scorer(counterfactual)
        return replace(explained, counterfactual_text=counterfactual.text, cut_off=cut_off, effect=effect)


def check_has_parts(trace: Trace) -> None:
    """No model is needed to see that there is nothing to explain."""
    sentences = prompt_parts.sentences_of(trace.prompt)
    if not sentences:
        raise InputError("The prompt is empty, so it has no part to take out. Explain another trace.")
    if trace.prompt.raw and len(sentences) == 1:
        raise InputError("This raw prompt is one sentence, so nothing would be left of it. Explain a longer one.")
    if trace.forced == len(trace.steps):
        raise InputError("Every token of this text was forced, so the prompt decided none. Explain another trace.")


def _most_parts(trace: Trace, budget: int | None) -> int:
    """Within a budget, each part gets room for a text twice as long as the trace's. But there are two at least."""
    if budget is None:
        return _USUAL_PARTS
    room = min(2 * len(trace.steps), trace.limit) - trace.forced
    affordable = budget // max(room, 1)
    return min(max(affordable, 2), budget, _MOST_PARTS)


def _beginning_with(batch: Batch, model: Model) -> Model:
    """The model, with this for its first batch. If memory runs out, the engine asks for another."""
    unused = [batch]
    return model.with_batch(lambda: unused.pop() if unused else model.batch())
