"""From a prompt to token ids: the chat template, one BOS, and users' text kept as text."""

import datetime
import itertools
import re
import unicodedata
from dataclasses import replace

import jinja2

from cftokens.core.errors import InputError, brief, warn
from cftokens.core.prompt import Message, Prompt
from cftokens.vocabulary.table import TokenTable

# Stands in for a control token's spelling while the template and the tokenizer do their work.
_STAND_IN = "qzcftoken{}qz"
_STAND_INS = re.compile(_STAND_IN.format(r"(\d+)").encode())
_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)""")


def uses_template(table: TokenTable, prompt: Prompt) -> bool:
    return not prompt.raw and bool(table.tokenizer.chat_template)


def encode_prompt(table: TokenTable, prompt: Prompt) -> list[int]:
    typed = [] if prompt.raw else [spelling for spelling in table.controls if spelling in prompt.text]
    ids = _restore(table, _encode(table, _disguise(prompt, typed)), typed) if typed else _encode(table, prompt)
    _warn_of_losses(table, prompt, ids)
    return ids or [i for i in (table.tokenizer.bos_token_id, table.tokenizer.eos_token_id) if i is not None][:1]


def _encode(table: TokenTable, prompt: Prompt) -> list[int]:
    tokenizer, templated = table.tokenizer, uses_template(table, prompt)
    text = _render(table, prompt) if templated else prompt.text
    ids = tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
    bos = tokenizer.bos_token_id
    # A tokenizer that was saved for training ends every text.
    if not (templated or table.ends_prompts) and tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]:
        ids = ids[:-1]
    return ids[1:] if ids[:2] == [bos, bos] and tokenizer.encode("")[:1] == [bos] else ids


def _render(table: TokenTable, prompt: Prompt) -> str:
    def render(prompt: Prompt) -> str:
        return table.tokenizer.apply_chat_template(
            [vars(message).copy() for message in prompt.messages],
            tokenize=False,
            add_generation_prompt=True,
            chat_template=_dated(table.tokenizer.get_chat_template(), prompt.date),
        )

    def attempt(prompt: Prompt) -> str | Exception:
        try:
            return render(prompt)
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            return error

    text = attempt(prompt)
    if prompt.system and (isinstance(text, Exception) or prompt.system.strip() not in text):
        without = attempt(prompt.changed(system=""))
        if isinstance(without, str) and (isinstance(text, Exception) or without == text):
            raise InputError("This model's chat template takes no system prompt. Put that text in the user's message.")
    if isinstance(text, Exception):
        raise InputError(f"The model's chat template refused the messages ({brief(text)}). Change them, or use --raw.")
    return text


def _dated(template: str, date: str) -> str:
    """The template with its calls for today's date answered. It cannot be handed a function."""
    day = datetime.datetime.fromisoformat(date)
    return _TODAY.sub(lambda call: repr(day.strftime(call[2])), template)


def _disguise(prompt: Prompt, typed: list[str]) -> Prompt:
    pattern = re.compile("|".join(map(re.escape, sorted(typed, key=len, reverse=True))))
    messages = (
        Message(message.role, pattern.sub(lambda found: _STAND_IN.format(typed.index(found[0])), message.content))
        for message in prompt.messages
    )
    return replace(prompt, messages=tuple(messages))


def _restore(table: TokenTable, ids: list[int], typed: list[str]) -> list[int]:
    """Spell again, in ordinary tokens, each stretch of text that holds a stand-in."""
    spellings = {b"%d" % number: spelling.encode() for number, spelling in enumerate(typed)}
    restored = []
    for _, stretch in itertools.groupby(ids, lambda token: bool(table.pieces[token])):
        tokens = list(stretch)
        data, count = _STAND_INS.subn(lambda found: spellings.get(found[1], found[0]), table.join(tokens))
        restored += table.spell(data, lossy=True) if count else tokens
    return restored


def _warn_of_losses(table: TokenTable, prompt: Prompt, ids: list[int]) -> None:
    def letters(text: str) -> set[str]:
        return set(unicodedata.normalize("NFKD", text).casefold())

    controls = (table.spellings[i] for i in ids if not table.pieces[i] and i != table.tokenizer.unk_token_id)
    kept = letters(table.join(ids).decode(errors="replace") + ("".join(controls) if prompt.raw else ""))
    text = prompt.text.replace(table.tokenizer.unk_token or "", "") if prompt.raw else prompt.text
    if lost := sorted(char for char in set(text) if not char.isspace() and not letters(char) <= kept):
        listed = ", ".join(map(repr, lost[:12])) + (" and more" if lost[12:] else "")
        warn(f"The model will not see {listed}: its tokenizer drops them or reads them as unknown.")
