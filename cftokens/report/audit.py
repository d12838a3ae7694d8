"""The outline of an audit."""

from cftokens.auditing.results import Audit
from cftokens.records.changes import quoted
from cftokens.report import phrases
from cftokens.report.outline import Lead, Note, Outline, Part, Table


def outline(audit: Audit) -> Outline:
    p_value = "below 0.0001" if audit.p_value < 1e-4 else phrases.number(audit.p_value, 2)
    basis = f"{phrases.count(audit.tokens, 'token')} in {phrases.count(audit.texts, 'text')}"
    parts: list[Part] = [Lead(_answer(audit)), f"The p-value is {p_value}, from {basis}. {_finding(audit)}"]
    if audit.logprob_error is not None and audit.kl is not None:
        taken = "raw" if audit.logprobs_taken_as == "raw" else "those after the temperature"
        parts.append(
            f"The file's logprobs, taken as {taken}, are off by {phrases.number(audit.logprob_error, 3)} on average."
            f" Their KL is {phrases.number(audit.kl, 3)} nats a token."
            f" Off by more than rounding: {audit.logprob_strays:,}."
        )
    if audit.worst:
        rows = [
            (
                str(one.record),
                str(one.step),
                quoted(one.before),
                quoted(one.token),
                quoted(one.expected),
                _chance(one.probability),
            )
            for one in audit.worst
        ]
        header = ("Record", "Step", "After", "Token", "The model's likeliest", "Probability")
        parts.append(Table(header, rows, "The tokens that fit least", "stacks"))
    if audit.repeats:
        parts.append(
            Note(f"Left out, since they may be copies of an earlier reply to their prompt: {audit.repeats:,}.")
        )
    if audit.split_by_us:
        parts.append(Note("Texts without token ids were split by the tokenizer, which can make a token look unlikely."))
    return Outline("Audit", parts, [audit.model, audit.best_fit, *audit.ruled_out])


def _answer(audit: Audit) -> str:
    if audit.consistent:
        return f"{audit.model} could have written these texts."
    return f"{audit.model} cannot have written these texts, with these prompts and settings."


def _finding(audit: Audit) -> str:
    if audit.strays is not None:
        sentences = [
            f"At {phrases.count(audit.strays, 'step')}, the token trails the model's best by more than rounding."
        ]
        if audit.consistent:
            sentences.append(f"It would have taken {audit.detectable_strays:,} to detect another model.")
    elif audit.consistent:
        kl = phrases.number(audit.detectable_kl or 0, 2)
        sentences = [f"So many tokens can detect a --rival whose KL is {kl} a token or more. A closer one could pass."]
    else:
        sentences = ["Another system prompt, chat template or sampler would show like this too."]
    if audit.best_fit != audit.model:
        sentences.insert(0, f"Of the rivals and settings that were tried, {audit.best_fit} fits best.")
    if audit.ruled_out:
        sentences.append(f"{'Ruled out' if audit.consistent else 'Also ruled out'}: {', '.join(audit.ruled_out)}.")
    return " ".join(sentences)


def _chance(probability: float) -> str:
    if probability >= 0.001 or not probability:
        return phrases.share(probability)
    return f"1 in {1 / probability:,.0f}" if probability > 1e-9 else "below 1 in a billion"
