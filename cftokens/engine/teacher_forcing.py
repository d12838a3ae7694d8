"""The logits that given texts were drawn from, many rows a pass."""

from collections.abc import Iterator, Sequence

import torch

from cftokens.backends.cores import sharing_cores
from cftokens.backends.protocol import LoopRequest, Model, Text, Tokens
from cftokens.engine.processors.batch import adjusting, batch_for, processors_for
from cftokens.options.settings import Settings
from cftokens.records.trace import Step, Trace
from cftokens.text.prompt import Prompt

_CACHED_TOKENS = 8192  # among so many, rows share their prefixes and their passes
_NO_PROCESSORS = Settings()


def forced_text(model: Model, prompt_ids: Tokens, tokens: Tokens) -> Text:
    model.check(prompt_ids, tokens)
    return Text(prompt_ids, tokens[:-1], len(tokens))


def teacher_force(
    model: Model,
    texts: Sequence[tuple[Tokens, Tokens]],
    stepwise: bool = False,
    checked: bool = True,
    *,
    settings: Settings = _NO_PROCESSORS,
    prompts: Sequence[Prompt] = (),
) -> Iterator[tuple[int, torch.Tensor]]:
    """For prompts and their replies: a text's number, and [steps, width] for its next steps, until all are given.

    The logits have been through the processors of `settings`. If those may hold a constraint, give each text's prompt.
    `stepwise` makes the very passes that plain decoding makes, and so rounds as it does. Unless `checked`, a last token
    may lie just past the context: it is never read.
    """
    prompt_of = dict(enumerate(prompts))
    window: dict[int, Text] = {}
    size = 0
    for number, (prompt_ids, tokens) in enumerate(texts):
        if tokens:
            if checked:
                model.check(prompt_ids, tokens)
            window[number] = Text(prompt_ids, tokens[:-1], len(tokens))
            size += len(prompt_ids) + len(tokens)
        if size >= _CACHED_TOKENS or number == len(texts) - 1:
            with sharing_cores():
                yield from batch_for(model, settings, window, prompt_of).read(window, stepwise)
            window = {}
            size = 0


def scan(
    model: Model,
    prompt_ids: Tokens,
    tokens: Tokens,
    stepwise: bool = False,
    *,
    settings: Settings = _NO_PROCESSORS,
    prompt: Prompt | None = None,
) -> Iterator[torch.Tensor]:
    """The logits of one text, a step at a time."""
    prompts = [prompt] if prompt else []
    for _, block in teacher_force(model, [(prompt_ids, tokens)], stepwise, settings=settings, prompts=prompts):
        yield from block


def scan_trace(model: Model, trace: Trace, steps: int | None = None) -> Iterator[torch.Tensor]:
    """The logits that a trace's first steps were drawn from, rounded as they were then."""
    stepwise = not model.keeps_tokens
    tokens = trace.token_ids[:steps]
    return scan(model, trace.prompt_token_ids, tokens, stepwise, settings=trace.settings, prompt=trace.prompt)


def audit(model: Model, requests: Sequence[LoopRequest]) -> list[list[Step]]:
    """On a backend that owns its loop, texts are forced through the race. Each request holds a whole one."""
    loop, steps = model.own_loop(), [list[Step]() for _ in requests]
    while left := {at: request for at, request in enumerate(requests) if len(steps[at]) < len(request.forced)}:
        for at, step in loop.steps(left):
            steps[at].append(step)
    return steps


def audit_request(
    model: Model, prompt: Prompt, prompt_ids: Tokens, settings: Settings, seed: int, forced: Sequence[tuple[int, int]]
) -> LoopRequest:
    adjust = adjusting(model, processors_for(model, settings, prompt_ids, prompt))
    return LoopRequest(prompt_ids, settings, seed, len(forced), forced, start=0, rivals=1, audits=True, adjust=adjust)


def pick_of(step: Step) -> int:
    """The token that won an audited step."""
    return step.runner_up.token_id if step.runner_up and (step.margin or 0) < 0 else step.token_id
