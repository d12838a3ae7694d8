"""The sentences that describe an evaluation.

A change is always the later arm minus the earlier one, so a drop is negative everywhere.
"""

from cftokens.evaluation import wording
from cftokens.evaluation.intervals import excludes_zero
from cftokens.evaluation.metrics import SampleMetric
from cftokens.evaluation.results import Evaluation, Figures, Gate, ModelScore, Pair
from cftokens.evaluation.summary import SKIPPED
from cftokens.records.changes import quoted
from cftokens.report import phrases

CLEAR_MARK = "*"
_MOST_NAMED = 5


def answer(evaluation: Evaluation) -> str:
    """Whether the gates passed. Without gates, which arm is better."""
    if evaluation.gates:
        return _gates_answer(evaluation)
    if evaluation.ranked_by == "kl":
        return _distance_answer(evaluation)
    if len(evaluation.pairs) == 1:
        return _pair_answer(evaluation, evaluation.pairs[0])
    arms = phrases.count(len(evaluation.models), "arm")
    if not any(pair.clear for pair in evaluation.pairs):
        return f"This study finds no clear difference among its {arms}."
    best = [_name(model.name) for model in ranked(evaluation) if model.rank == 1]
    return f"{_listed(best)} {'ranks' if len(best) == 1 else 'rank'} first of the {arms}."


def _gates_answer(evaluation: Evaluation) -> str:
    gates = evaluation.gates
    if evaluation.passed and len(gates) > 1:
        return f"Passed: each of the {len(gates)} gates rules out a change beyond its limit."
    if evaluation.passed:
        return f"Passed: {_what_a_gate_forbids(evaluation, gates[0])} is ruled out."
    failed = [gate for gate in evaluation.gates_by_outcome if gate.outcome != "passed"]
    is_worse = failed[0].outcome == "worse"
    finding = "Failed: there is" if is_worse else "Undecided, so it fails: this study cannot rule out"
    others = f", and {phrases.count(len(failed) - 1, 'other gate')} failed too" if len(failed) > 1 else ""
    return f"{finding} {_what_a_gate_forbids(evaluation, failed[0])}{others}."


def _what_a_gate_forbids(evaluation: Evaluation, gate: Gate) -> str:
    arms = f"from {_name(evaluation.models[0].name)} to {_name(gate.arm)}"
    if gate.option == "max_kl":
        return f"a KL divergence of more than {phrases.number(gate.limit)} a token {arms}"
    return f"a drop in score of more than {phrases.number(gate.limit)} {arms}"


def _pair_answer(evaluation: Evaluation, pair: Pair) -> str:
    a, b = _name(pair.a), _name(pair.b)
    if pair.estimate.is_exact:
        return f"{b} and {a} have the same model, prompts and settings, so neither is better."
    is_better = pair.estimate.mean > 0
    if evaluation.ranked_by == "judge" and pair.clear:
        winner, loser = (b, a) if is_better else (a, b)
        return f"The judge prefers {winner} to {loser}."
    if evaluation.ranked_by == "judge":
        return f"The judge has no clear preference between {a} and {b}."
    if pair.clear:
        size = change(evaluation, pair)[0].lstrip("+−")
        return f"{b} scores {size} {'higher' if is_better else 'lower'} than {a}."
    if evaluation.fixed_prompts and excludes_zero(evaluation.interval_of(pair)):
        return f"{b} scores {'higher' if is_better else 'lower'} than {a} on exactly these prompts."
    return f"This study finds no clear difference between {a} and {b}."


def _distance_answer(evaluation: Evaluation) -> str:
    pairs = evaluation.baseline_pairs
    _, pair = min(zip(evaluation.models[1:], pairs, strict=True), key=lambda both: both[0].rank)
    first, closest = _name(pair.a), _name(pair.b)
    if pair.kl is None:
        same = phrases.share(pair.identical)
        return f"No KL can be had, but {same} of the texts of {closest} are the same as those of {first}."
    kl = f"a KL divergence of {phrases.number(pair.kl, 3)} nats a token"
    return f"{closest} is closest to {first}, with {kl}." if pairs[1:] else f"{closest} has {kl} from {first}."


def counts(evaluation: Evaluation, pair: Pair) -> str:
    if pair.worse is None:
        return ""
    return f"Of {phrases.count(evaluation.prompts, 'prompt')}, {pair.worse:,} got worse and {pair.better:,} got better."


def length_change(pair: Pair) -> tuple[str, str]:
    """The change, and its interval."""
    if pair.length_change is None:
        return phrases.UNKNOWN, ""
    change, *ends = (
        f"{value:+z.0%}".replace("-", "−") for value in (pair.length_change.difference, *(pair.length_change.ci or ()))
    )
    return change, " to ".join(ends)


def gate_line(gate: Gate) -> str:
    heading = {"passed": "Gate passed.", "worse": "Gate failed.", "undecided": "Gate undecided, so it fails."}
    return f"{heading[gate.outcome]} {gate.message}"


def size(evaluation: Evaluation) -> str:
    measure = "compared by a judge" if evaluation.ranked_by == "judge" else f"scored by {evaluation.scorer}"
    if evaluation.ranked_by == "kl":
        measure = f"measured against {_name(evaluation.models[0].name)}"
    prompts, samples = phrases.count(evaluation.prompts, "prompt"), phrases.count(evaluation.samples, "sample")
    if evaluation.planned_prompts > evaluation.prompts:
        prompts = f"{evaluation.prompts:,} of the {evaluation.planned_prompts:,} prompts"
    return f"{prompts} with {samples} each, {measure}."


def ranked(evaluation: Evaluation) -> list[ModelScore]:
    """The arms, best first."""
    return sorted(evaluation.models, key=lambda model: (model.rank, -standing(evaluation, model)))


def standing(evaluation: Evaluation, model: ModelScore) -> float:
    """The figure of one arm that ranks are about."""
    return model.win_rate if evaluation.ranked_by == "judge" and model.win_rate is not None else model.mean


def arm_terms(evaluation: Evaluation) -> list[str]:
    """What the table of arms needs explained."""
    models = evaluation.models
    notes = ["An arm is one of the things compared: a model, with its prompt and settings."]
    if len({model.rank for model in models}) < len(models):
        notes.append("Arms that this study cannot tell apart are tied.")
    if any(model.win_rate is not None for model in models):
        notes.append("Wins is the share of its comparisons in which the judge preferred an arm. A tie counts as half.")
    if any(model.truncated for model in models):
        notes.append("A text is cut off if it reaches a limit before its end. The mean scores it as it stands.")
    if any(model.unanswered for model in models):
        notes.append("A text in which the scorer found no answer scores 0.")
    if any(model.failed for model in models):
        notes.append("Failed is the share of episodes whose program failed or was stopped. They get the lowest score.")
    return notes


def arm_notes(evaluation: Evaluation) -> list[str]:
    """What limits the table's figures."""
    notes = []
    if any(model.unknown for model in evaluation.models):
        notes.append("Unknown is the share of rows that are no fair measurement. A gate counts them against a pass.")
    if not evaluation.has_known_range:
        notes.append("The scores have no known range. The intervals go by the range seen, and guarantee nothing.")
    return notes


def differences(evaluation: Evaluation) -> list[str]:
    """How each arm differs from the first, where its name does not say it all."""
    first, *others = evaluation.models
    return [
        f"{_name(model.name)} differs from {_name(first.name)} in: {'; '.join(model.changes)}."
        for model in others
        if model.changes and model.changes != (f"model {first.name} → {model.name}",)
    ]


def change(evaluation: Evaluation, pair: Pair) -> tuple[str, str]:
    """A pair's change, and the interval that gates go by."""
    return wording.change_and_interval(pair.estimate.mean, evaluation.interval_of(pair))


def interval_name(evaluation: Evaluation) -> str:
    return f"{wording.level(evaluation.confidence)} interval"


def change_heading(evaluation: Evaluation, pair: Pair) -> str:
    if evaluation.ranked_by == "judge":
        return f"Wins minus losses of {_name(pair.b)} against {_name(pair.a)}: {change(evaluation, pair)[0]}"
    return f"Change from {_name(pair.a)} to {_name(pair.b)}: {change(evaluation, pair)[0]}"


def intervals(evaluation: Evaluation, pair: Pair) -> str:
    estimate = pair.estimate
    like_these, exactly_these = (estimate.interval(evaluation.alpha, fixed) for fixed in (False, True))
    if like_these is None or exactly_these is None:
        return "There is no interval, since the study has too few texts that differ in score."
    wide, narrow = (wording.change_and_interval(estimate.mean, ends)[1] for ends in (like_these, exactly_these))
    sentence = f"The {interval_name(evaluation)} is {wide} on prompts like these, and {narrow} on exactly these."
    if wide == narrow:
        sentence = f"The {interval_name(evaluation)} is {wide}."
    elif evaluation.fixed_prompts and evaluation.gates:
        sentence += " The gates go by the second."
    if excludes_zero(like_these) and not pair.clear:
        sentence += f" It leaves out 0, but among {len(evaluation.pairs)} pairs of arms that can happen by chance."
    return sentence


def pair_notes(evaluation: Evaluation, pair: Pair) -> list[str]:
    """What else is known of a pair. The first pair's notes explain their terms."""
    explains = pair is evaluation.leading_pairs[0]
    notes = []
    if pair.judge:
        notes.append(_judged(evaluation, pair))
    if evaluation.ranked_by != "judge":
        notes += [_method(evaluation, pair, explains), pair.verdict if pair.saving_is_known else ""]
    if not pair.shared_noise:
        notes.append(pair.verdict)
    notes.append(_closeness(evaluation, pair, explains))
    return [note for note in notes if note]


def _judged(evaluation: Evaluation, pair: Pair) -> str:
    judge = pair.judge
    assert judge
    win, tie, loss = map(phrases.share, (judge.win, judge.tie, judge.loss))
    sentence = f"By the judge, {_name(pair.b)} wins {win} of the comparisons, ties {tie} and loses {loss}."
    if evaluation.ranked_by == "judge":
        return sentence
    lead, ends = wording.change_and_interval(judge.win - judge.loss, judge.ci)
    return f"{sentence} Wins minus losses is {lead}{_in_brackets(evaluation, ends, judge.ci)}."


def _method(evaluation: Evaluation, pair: Pair, explains: bool) -> str:
    """Why the change is not one mean minus the other, or why it is."""
    if pair.cross_reason == SKIPPED:
        return ""
    if not _is_cross_scored(pair):
        reason = (pair.cross_reason or "there are too few texts").rstrip(".")
        return f"That is one mean minus the other. Cross-scoring, which can sharpen it, was not used: {reason}."
    subtraction = wording.change_and_interval(pair.difference, evaluation.interval_of(pair))[0]
    if subtraction == change(evaluation, pair)[0]:
        return ""
    reason = "it also uses the probability that each arm gives to the other's texts (cross-scoring)"
    return (
        f"One mean minus the other is {subtraction}, but the figure above is a better estimate,"
        f" because {reason if explains else 'it is cross-scored'}."
    )


def _is_cross_scored(pair: Pair) -> bool:
    return bool(pair.cross and pair.cross.ci)


def _closeness(evaluation: Evaluation, pair: Pair, explains: bool) -> str:
    sentences = [f"{phrases.share(pair.identical)} of the texts are the same in both arms."]
    if pair.length_change and pair.identical < 1:
        change, ends = length_change(pair)
        sentences.append(f"Their length changes by {change}{_in_brackets(evaluation, ends, ends)}.")
    if _constraints_differ(evaluation, pair):  # the figures below then depend on what follows a forbidden token
        return " ".join(sentences)
    if pair.flip_rate is not None:
        sentences.append(
            "Given the same text so far and the same random numbers, the arms pick different tokens"
            f" at {phrases.share(pair.flip_rate)} of steps."
        )
    if pair.kl is not None:
        meaning = ", which is 0 for equal distributions," if explains else ""
        ends = _in_brackets(evaluation, phrases.interval(pair.kl_ci), pair.kl_ci)
        sentences.append(f"Their KL divergence{meaning} is {phrases.number(pair.kl, 3)} nats a token{ends}.")
    return " ".join(sentences)


def _constraints_differ(evaluation: Evaluation, pair: Pair) -> bool:
    traces = [model.first_trace for model in evaluation.models if model.name in (pair.a, pair.b)]
    return len({trace.settings.constraint for trace in traces if trace}) > 1


def _in_brackets(evaluation: Evaluation, ends: str, interval: object) -> str:
    return f" ({interval_name(evaluation)} {ends})" if interval else ""


def metric_notes(evaluation: Evaluation) -> list[str]:
    metrics = filter(None, map(SampleMetric.named, evaluation.metrics))
    notes = [f"{metric.name} is {metric.meaning}." for metric in metrics]
    return notes + _table_notes(list(evaluation.metrics.values()))


def groups_answer(evaluation: Evaluation) -> str:
    """Where the arms differ."""
    clear = [
        value
        for value, group in evaluation.groups.items()
        if any(pair.clear for figures in (group, *group.metrics.values()) for pair in shown(evaluation, figures))
    ]
    groups = phrases.count(len(evaluation.groups), "group")
    if not clear:
        return f"No change is clear within any of the {groups}. A group has fewer prompts, so its interval is wider."
    return f"A change is clear in {len(clear):,} of the {groups}: {_listed(list(map(quoted, clear)))}."


def group_notes(evaluation: Evaluation) -> list[str]:
    groups = list(evaluation.groups.values())
    notes = _table_notes([*groups, *(metric for group in groups for metric in group.metrics.values())])
    if evaluation.groups_not_run:
        names = _listed(list(map(quoted, evaluation.groups_not_run)))
        notes.insert(0, f"The study stopped before it came to any prompt of {names}.")
    if len(groups) > 1:
        notes.append(
            "Each interval is for its own group, so one may leave out 0 by chance. What is clear allows for that."
        )
    return notes


def shown(evaluation: Evaluation, figures: Figures) -> tuple[Pair, ...]:
    """The pairs of a group or a metric that views show."""
    return figures.pairs[: len(evaluation.shown_pairs)]


def _table_notes(rows: list[Figures]) -> list[str]:
    pairs = [pair for figures in rows for pair in figures.pairs]
    notes = []
    if any(pair.clear for pair in pairs):
        notes.append(f"{CLEAR_MARK} marks a change that is clearly not 0.")
    if any(_is_cross_scored(pair) and not pair.judge for pair in pairs):
        notes.append("A cross-scored change can differ from one mean minus the other, and is the better estimate.")
    return notes


def _name(arm: str) -> str:
    """A name such as `smol, temperature 1.5` would run into the sentence around it."""
    return quoted(arm) if " " in arm else arm


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        return f"{', '.join(names[:_MOST_NAMED])} and {len(names) - _MOST_NAMED:,} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
