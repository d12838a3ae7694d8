"""The sentences that describe an evaluation, at a terminal and on a page."""

from typing import Any

from cftokens.report.phrases import difference, interval, share


def verdict(pair: Any) -> str:
    """Which of two arms scores higher, if that is clear."""
    gap, ci = pair.best
    if pair.differs:
        return f"{pair.b} scores {'higher' if gap > 0 else 'lower'} than {pair.a}."
    return f"{pair.b} and {pair.a} {'score alike' if ci == (0, 0) else 'cannot be told apart'}."


def method(pair: Any) -> str:
    """How a pair's leading figure was found, and what else those passes gave."""
    if not pair.cross:
        return f"That is the paired difference. There is no cross-scored one: {pair.cross_reason.rstrip('.')}."
    kl = "" if pair.kl is None else f"KL is {pair.kl:.3g} a token ({interval(pair.kl_ci)}). "
    paired = f"{difference(pair.difference)} ({interval(pair.ci)})"
    return f"That is cross-scored; paired, it is {paired}. {kl}The pick flips at {share(pair.flip_rate)} of positions."


def ranked(evaluation: Any) -> list[tuple[str, Any]]:
    """The arms, best first, each with its rank. An equals sign marks a tie."""
    ranks = [model.rank for model in evaluation.models]
    best_first = sorted(evaluation.models, key=lambda model: (model.rank, -model.mean))
    return [(f"{model.rank}{'=' * (ranks.count(model.rank) > 1)}", model) for model in best_first]


def judged(pair: Any) -> str:
    judge = pair.judge
    rates = f"wins {share(judge.win)}, ties {share(judge.tie)} and loses {share(judge.loss)}"
    return f"By the judge, {pair.b} {rates} (95% interval for wins minus losses: {interval(judge.ci)})."
