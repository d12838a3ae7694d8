"""The model's own log-probabilities of a text, before any temperature, filter, penalty or constraint.

A trace cannot give them: its steps hold the sampled distribution, and the tokens that came closest under the noise.
So the finished text is read once more.
"""

from typing import Any

import torch

from cftokens.backends.protocol import Model
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.records.trace import Rival, Step, Trace

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@torch.inference_mode()
def logprobs_of(model: Model, trace: Trace, top: int) -> list[dict[str, Any]]:
    """An entry for each token that shows in the text, with the `top` likeliest tokens of its step."""
    if model.info.hides_tokens:
        return _as_given(trace, top)
    entries: list[dict[str, Any]] = []
    tokens = trace.token_ids[: _shown_steps(trace)]
    for _, block in teacher_force(model, [(trace.prompt_token_ids, tokens)]):
        logprobs = block.float().log_softmax(1)
        written = tokens[len(entries) : len(entries) + len(block)]
        own = logprobs.gather(1, model.columns.tensor(written)[:, None])[:, 0].tolist()
        best = logprobs.topk(min(top, logprobs.shape[1]))
        for token, logprob, ids, values in zip(written, own, best.indices.tolist(), best.values.tolist(), strict=True):
            likeliest = [_entry(model, *pair) for pair in zip(ids, values, strict=True) if pair[1] > -torch.inf]
            entries.append(_entry(model, token, logprob) | {"top_logprobs": likeliest})
    return entries


def _as_given(trace: Trace, top: int) -> list[dict[str, Any]]:
    """Those that a server sent with its whole reply, if it sent any."""

    def entry(token: Step | Rival) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

    steps = [step for step in trace.steps if step.logprob is not None]
    return [entry(step) | {"top_logprobs": list(map(entry, step.top_logprobs[:top]))} for step in steps]


def _shown_steps(trace: Trace) -> int:
    """A stop token adds nothing to the text, nor do those of a stop string."""
    count = len(trace.steps)
    while count and not trace.steps[count - 1].text:
        count -= 1
    return count


def _entry(model: Model, token: int, logprob: float) -> dict[str, Any]:
    table = model.table
    return {"token": table.label(token), "logprob": max(logprob, _LOWEST), "bytes": list(table.pieces[token])}
