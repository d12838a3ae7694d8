"""What an evaluation's page needs besides its sentences and tables."""

import base64
from collections.abc import Callable
from dataclasses import replace

from cftokens.evaluation.results import Evaluation, Example, ModelScore, Pair
from cftokens.report import layout, phrases
from cftokens.report.plot import error_plot
from cftokens.report.run_rows import RunRows
from cftokens.text import replies


def plot_address(evaluation: Evaluation, pair: Pair) -> str:
    """A plot of its own for each pair, so that a narrow window can put one under another."""
    image = error_plot(replace(evaluation, pairs=(pair,)), "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image).decode()


def worse_tables(evaluation: Evaluation) -> Callable[[], list[RunRows]]:
    """For each arm that is behind the first on some prompts. Those that failed come first."""
    pairs = [pair for pair in evaluation.leading_pairs if pair.worse_prompts]
    return lambda: [RunRows.of_worse(pair, evaluation.ranked_by == "scorer") for pair in pairs]


def reach(evaluation: Evaluation) -> float:
    """How far from zero the axis of changes has to go."""
    ends = [0.0]
    for pair in evaluation.shown_pairs:
        ends += [pair.estimate.mean, *(evaluation.interval_of(pair) or ())]
    return max(map(abs, ends)) or 1


def settings(model: ModelScore) -> str:
    assert model.first_trace
    return " · ".join([f"seed {model.seed}", *phrases.settings_of(model.first_trace)])


def prompt_parts(model: ModelScore, baseline: ModelScore) -> list[tuple[str, list[tuple[str, bool]]]]:
    """An arm's first prompt, with what the baseline's lacks marked. It is left out where it is the baseline's."""
    assert model.first_trace
    prompt = model.first_trace.prompt
    if model is baseline or baseline.first_trace is None:
        return layout.prompt_parts(prompt)
    if prompt.asks_the_same(baseline.first_trace.prompt):
        return []
    return layout.prompt_parts(prompt, baseline.first_trace.prompt)


def prompts_differ(evaluation: Evaluation, pair: Pair) -> bool:
    traces = [model.first_trace for model in evaluation.models if model.name in (pair.a, pair.b)]
    return len({trace.prompt.question for trace in traces if trace}) > 1


def outputs(example: Example) -> list[replies.Parsed]:
    """Both texts, each split into its thinking and its reply."""
    found = []
    for text, reply in zip((example.text_a, example.text_b), example.replies, strict=True):
        parsed = replies.parse(text)
        if reply is not None and parsed.reasoning is None and text.endswith(reply):  # its markers were special tokens
            parsed = replies.Parsed(text.removesuffix(reply).strip(), reply)
        found.append(parsed)
    return found
