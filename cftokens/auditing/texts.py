"""The texts to audit, from a run or from a file of records, in the model's tokens."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cftokens.backends.protocol import Model, Tokens
from cftokens.base.errors import InputError
from cftokens.datasets import layouts
from cftokens.datasets.prompts import Source, opened, records_of
from cftokens.datasets.reading import Reading
from cftokens.datasets.record_reader import RecordReader
from cftokens.datasets.records import Record, as_text, parsed, quoted
from cftokens.datasets.unused import UnusedColumns
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.records.stored import as_stored, is_foreign, is_run, read_rows
from cftokens.records.trace import Trace
from cftokens.text import entries
from cftokens.text.prompt import Prompt

_RESPONSES = ("response", "completion", "reply", "output")
_THINKING = ("reasoning", "reasoning_content")


@dataclass(frozen=True)
class Claim:
    """A text that the model is said to have written, as the file gives it."""

    id: str | int
    where: str
    settings: Settings
    prompt: Prompt | None
    prompt_ids: Tokens | None
    response: str | None
    token_ids: Tokens | None = None
    logprobs: list[float] | None = None
    #: The bytes of each token, where the logprobs came with them.
    pieces: list[bytes] | None = None
    #: The tokenizer of the ids, if it is known, and how many of the first tokens were not sampled.
    vocabulary: str | None = None
    forced: int = 0


@dataclass(frozen=True)
class GivenTokens:
    """A claim in the model's tokens, without any stop token."""

    id: str | int
    settings: Settings
    prompt: Prompt
    prompt_ids: Tokens
    tokens: Tokens
    logprobs: list[float] | None = None
    #: Whether we split it into tokens, so that they may not be those that were sampled.
    is_split_by_us: bool = False
    forced: int = 0


def read_claims(source: Source, options: OptionSet) -> tuple[list[Claim], int]:
    """The claims, and how many were left out. A prompt's replies may be copies, so a file gives only the first."""
    is_ours = isinstance(source, Trace) or (
        isinstance(source, str | os.PathLike) and source != "-" and not is_foreign(source)
    )
    claims = list(_of_stored(source, options) if is_ours else _of_records(source, options))
    kept: dict[object, Claim] = {}
    for number, claim in enumerate(claims):
        is_independent = is_ours and claim.settings.temperature
        kept.setdefault(number if is_independent else repr(claim.prompt_ids or claim.prompt), claim)
    if not kept:
        raise InputError("There is no text to audit. Give records that have a prompt and a response.")
    return list(kept.values())[: options.file.limit], len(claims) - len(kept)


def in_tokens(claim: Claim, model: Model) -> GivenTokens:
    try:
        return _in_tokens(claim, model)
    except InputError as error:
        raise InputError(f"{claim.where}: {error.message}") from None


def _in_tokens(claim: Claim, model: Model) -> GivenTokens:
    prompt = claim.prompt or Prompt.of("", raw=True)
    if claim.vocabulary not in (None, model.info.vocabulary):
        claim = replace(claim, prompt_ids=None, token_ids=None, forced=0)
    prompt_ids = claim.prompt_ids or model.encode(prompt)
    tokens = claim.token_ids if claim.token_ids is not None else _tokens_of(claim.pieces, model)
    is_split_by_us = tokens is None
    if tokens is None:
        # Bytes that were no whole character are lost, and with them what the later tokens followed.
        whole, _, _ = (claim.response or "").partition("\ufffd")
        tokens = model.spell(whole, prompt)
    model.check(prompt_ids, tokens)
    # A list of logprobs may hold one more, for a stop token that the text lacks.
    if claim.logprobs is not None and len(claim.logprobs) - len(tokens) not in (0, int(is_split_by_us)):
        remedy = "Give its `token_ids`, or leave the logprobs out" if is_split_by_us else "Give one for each token"
        raise InputError(f"it has {len(claim.logprobs):,} logprobs, and {len(tokens):,} tokens. {remedy}.")
    end = next((at for at, token in enumerate(tokens) if token in model.table.stop_ids), len(tokens))
    logprobs = claim.logprobs and claim.logprobs[:end]
    return GivenTokens(
        claim.id, claim.settings, prompt, prompt_ids, tokens[:end], logprobs, is_split_by_us, claim.forced
    )


def _tokens_of(pieces: list[bytes] | None, model: Model) -> Tokens | None:
    """None unless each piece is a token of the model."""
    table = model.table
    named = (
        {spelling.encode(): token for token, spelling in table.spellings.items() if not table.pieces[token]}
        if pieces
        else {}
    )
    tokens = []
    for piece in pieces or ():
        ids = table.ids_of.get(entries.text(piece)) if piece else sorted(table.stop_ids)
        if not ids and piece not in named:
            return None
        tokens.append(ids[-1] if ids else named[piece])
    return tokens or None


def _of_stored(source: Any, options: OptionSet) -> Iterator[Claim]:
    """A trace has its own settings, which the options may change."""
    for row in read_rows(source) if is_run(source) else [as_stored(source)]:
        id = 0 if row.id is None else f"{row.id}/{row.sample}"
        for trace in row.calls:
            if trace.settings.decoder == "power" or trace.observed:
                raise InputError(
                    f"The text {id} was power-sampled or given, so it is no sample of a model. Audit others."
                )
            has_ids = not trace.model.hides_tokens
            if trace.reasoning and not has_ids:
                raise _thinking_hidden(f"The text {id}")
            are_tokens = trace.steps and not any(step.logprob is None or step.partial for step in trace.steps)
            is_listed = are_tokens and not has_ids
            yield Claim(
                id=id,
                where=f"The text {id}",
                settings=trace.settings.changed({"decoder": "plain", "coupling": "step", **options.sampling}),
                prompt=options.chat.applied_to(trace.prompt),
                prompt_ids=trace.prompt_token_ids,
                response=trace.text,
                token_ids=trace.token_ids,
                logprobs=[step.logprob or 0 for step in trace.steps] if is_listed else None,
                pieces=[step.text.encode() for step in trace.steps] if is_listed else None,
                vocabulary=trace.model.vocabulary,
                forced=trace.forced,
            )


def _of_records(source: Source, options: OptionSet) -> Iterator[Claim]:
    settings = Settings().changed(options.sampling)
    known = ("prompt_token_ids", "token_ids", *_RESPONSES)
    for number, record in enumerate(records_of(opened(source), options.file, known)):
        if not isinstance(record.value, Mapping):
            raise record.error("this is no record with a prompt and a response. Give JSON Lines or a table of those.")
        prompt_ids, token_ids = _ids(record, "prompt_token_ids"), _ids(record, "token_ids")
        column = options.file.answer_column or next((name for name in _RESPONSES if record.columns(name)), None)
        response = record.cell(column, "--answer-column") or "" if column else None
        id, prompt = as_text(record.cell(options.file.id_column or "id")) or number, None
        if not prompt_ids:
            prompt, last_reply = _prompt(record, number, options)
            response = last_reply if response is None else response
        if token_ids is None and not isinstance(response, str | int | float):
            raise record.error(f"no `response` or `token_ids` among {quoted(record.value)}. Add the text to audit.")
        if token_ids is None and record.first_filled(*_THINKING):
            raise _thinking_hidden(f"{record.source}, {record.position}")
        where = f"{record.source}, {record.position}"
        yield Claim(id, where, settings, prompt, prompt_ids, as_text(response), token_ids, *_logprobs(record))


def _prompt(record: Record, number: int, options: OptionSet) -> tuple[Prompt, str | None]:
    """The prompt as it stands, with no passage or options added. And the reply, if a conversation ends in one."""
    given = replace(options.file, answer_column=None)
    if not (given.template or given.prompt_column or layouts.is_request(record)):
        given = replace(given, prompt_column=layouts.prompt_column(record, Reading()))
    cells = {
        key: cell for key, cell in record.value.items() if key not in record.columns("answer", *layouts.OTHER_ANSWERS)
    }
    item = RecordReader(record if given.template else replace(record, value=cells), given, Reading()).item(
        number, UnusedColumns()
    )
    reply = None if isinstance(item.prompt, str) else item.answer
    return Prompt.of(item.messages, **item.chat | options.given(options.chat)), reply


def _ids(record: Record, column: str) -> Tokens | None:
    ids = parsed(record.cell(column))
    if ids is not None and not (isinstance(ids, list) and all(type(one) is int and one >= 0 for one in ids)):
        raise record.error(f"`{column}` is no list of token ids. Give whole numbers, 0 or more.")
    return ids


def _logprobs(record: Record) -> tuple[list[float] | None, list[bytes] | None]:
    """A list of numbers, or of OpenAI's entries, which also tell the tokens."""
    given = parsed(record.cell("logprobs"))
    given = given.get("content", given) if isinstance(given, dict) else given
    if given is None:
        return None, None
    try:
        values = [float(one["logprob"] if isinstance(one, dict) else one) for one in given]
        told = [one for one in given if isinstance(one, dict) and "token" in one]
        pieces = [bytes(list(one["bytes"])) if one.get("bytes") else one["token"].encode() for one in told]
    except (TypeError, ValueError, KeyError, AttributeError):
        values = [math.nan]
    if not (isinstance(given, list) and all(-math.inf < value <= 1e-3 for value in values)):
        raise record.error("`logprobs` is no list of log-probabilities. Give a number, 0 or less, for each token.")
    return values, pieces if len(pieces) == len(values) else None


def _thinking_hidden(where: str) -> InputError:
    return InputError(
        f"{where}: its thinking stands apart from its reply, so the tokens between them are not known. Give the whole"
        " output as the `response`, or give `token_ids`."
    )
