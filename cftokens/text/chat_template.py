"""From a prompt to token ids: the chat template, one BOS, and users' text kept as text."""

import datetime
import itertools
import re
import unicodedata
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2

from cftokens.base.errors import InputError, warn
from cftokens.text import completeness, other_forms, replies, tool_turns
from cftokens.text.prompt import Message, Prompt
from cftokens.text.prompt_end import warn_of_split_token
from cftokens.text.table import TokenTable

# Stands in for a control token's spelling while the template and the tokenizer do their work.
_STAND_IN = "qzcftoken{}qz"
_STAND_INS = re.compile(_STAND_IN.format(r"(\d+)").encode())
_HEADER_LENGTH = 16  # characters
_DATE_CODES = [f"%{flag}{code}" for code in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ" for flag in ("", "-")]
# What gives away a template's format of tool calls. The first that is found counts.
_CALL_FORMATS = {
    "<|channel|>": "gpt-oss",
    "<|tool_call>": "gemma",
    "[TOOL_CALLS]": "mistral",
    "<parameter=": "qwen",
    "<arg_key>": "unknown",
    "<tool_call>": "hermes",
    "<|start_header_id|>": "llama",
}


def uses_template(table: TokenTable, prompt: Prompt) -> bool:
    return not prompt.raw and (table.is_hidden or bool(table.tokenizer.chat_template))


def call_format(table: TokenTable) -> str | None:
    """The form of tool calls that the chat template teaches, or "unknown". None if the template ignores tools."""
    if table.is_hidden:  # the server reads the calls, and we write them down in this form
        return "hermes"
    if not table.tokenizer.chat_template:
        return None
    template = table.tokenizer.get_chat_template(tools=[{}])  # a model may have a template of its own for tools
    if "tools" not in template:
        return None
    return next((name for sign, name in _CALL_FORMATS.items() if sign in template), "unknown")


def takes_tool_calls(table: TokenTable, prompt: Prompt) -> bool:
    """Whether the chat template reads a message's `tool_calls`."""
    return table.is_hidden or tool_turns.reads_calls(_template(table, prompt))


def strips_space(table: TokenTable, prompt: Prompt) -> bool:
    """Whether the space before a reply's first word is the tokenizer's. In a completion it is the text's."""
    return table.strips_space and (table.ends_prompts or (uses_template(table, prompt) and not prompt.prefill))


def shown_prompt(table: TokenTable, prompt: Prompt) -> str:
    """As the model will see it, special tokens included. For a server's own template, it is what is sent."""
    ids = encode_prompt(table, prompt)
    if not table.is_hidden:
        return table.shown(ids)
    return prompt.text if prompt.raw else "\n".join(f"{one.role}: {one.content or ''}" for one in prompt.messages)


def encode_prompt(table: TokenTable, prompt: Prompt) -> list[int]:
    if table.is_hidden:
        _check_sendable(prompt)
        return []
    if prompt.prefill and table.ends_prompts:
        raise InputError("--prefill cannot go with an encoder-decoder model, whose reply does not go on. Drop it.")
    given = prompt.text + prompt.prefill + repr([prompt.tools, *(message.extra for message in prompt.messages)])
    typed = [] if prompt.raw else [spelling for spelling in table.controls if spelling in given]
    ids = _encode(table, _disguise(table, prompt, typed) if typed else prompt)
    ids = _restore(table, ids, typed) if typed else ids
    _warn_of_losses(table, prompt, ids)
    _warn_of_unused(table, prompt)
    if prompt.prefill and uses_template(table, prompt):
        warn_of_split_token(table, prompt.prefill, "--prefill")
    if not (uses_template(table, prompt) or table.ends_prompts):
        warn_of_split_token(table, prompt.text + prompt.prefill, "A raw prompt")
    return ids or [i for i in (table.tokenizer.bos_token_id, table.tokenizer.eos_token_id) if i is not None][:1]


def _check_sendable(prompt: Prompt) -> None:
    if prompt.prefill and not prompt.raw:
        raise InputError("--prefill cannot go to a server that gives whole replies. Drop it, or use --raw.")
    if prompt.raw:
        _without_template(prompt)


def _encode(table: TokenTable, prompt: Prompt) -> list[int]:
    tokenizer, templated = table.tokenizer, uses_template(table, prompt)
    text = _templated(table, prompt) if templated else _without_template(prompt)
    ids = tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
    bos = tokenizer.bos_token_id
    # A tokenizer that was saved for training ends every text.
    if not (templated or table.ends_prompts) and tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]:
        ids = ids[:-1]
    return ids[1:] if ids[:2] == [bos, bos] and tokenizer.encode("")[:1] == [bos] else ids


def _templated(table: TokenTable, prompt: Prompt) -> str:
    prompt = completeness.shown_whole(prompt, partial(_render, table))
    text = _render(table, prompt)
    if isinstance(text, Exception):
        raise InputError(completeness.refusal(text))
    return text + (_placed_prefill(table, prompt, text) if prompt.prefill else "")


def _without_template(prompt: Prompt) -> str:
    if prompt.raw and prompt.tools:
        raise InputError("--raw sends the text alone, so the model would not see the tools. Drop it, or the tools.")
    return other_forms.with_tools_in_words(other_forms.with_calls_in_words(prompt)).text + prompt.prefill


def _template(table: TokenTable, prompt: Prompt) -> str:
    return table.tokenizer.get_chat_template(tools=prompt.tools) if uses_template(table, prompt) else ""


def _render(table: TokenTable, prompt: Prompt) -> str | Exception:
    render = partial(_render_messages, table, prompt)
    messages = [message.for_template() for message in prompt.messages]
    return render(tool_turns.fitted(messages, _template(table, prompt), render))


def _render_messages(table: TokenTable, prompt: Prompt, messages: tool_turns.Messages) -> str | Exception:
    try:
        return table.tokenizer.apply_chat_template(
            messages,
            tools=prompt.tools,
            tokenize=False,
            add_generation_prompt=True,
            chat_template=_dated(_template(table, prompt), prompt.date),
            **prompt.chat_options or {},
        )
    except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
        return error


def _dated(template: str, date: str) -> str:
    """The template with a `strftime_now` that tells the prompt's day. It cannot be handed a function."""
    if "strftime_now" not in template:
        return template
    day = datetime.datetime.fromisoformat(date)
    codes = (code for code in _DATE_CODES if code in template or "-" not in code)  # %-d is not on every system
    filters = "".join(f"|replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _disguise(table: TokenTable, prompt: Prompt, typed: list[str]) -> Prompt:
    pattern = re.compile("|".join(map(re.escape, sorted(typed, key=len, reverse=True))))
    markers = {spelling for spelling in table.markers.values() if replies.MARKERS.fullmatch(spelling)}

    def hidden(value: Any, is_models: bool = False) -> Any:
        def stand_in(found: re.Match[str]) -> str:
            return found[0] if is_models and found[0] in markers else _STAND_IN.format(typed.index(found[0]))

        if isinstance(value, dict):
            return {key: hidden(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(hidden, value))
        return pattern.sub(stand_in, value) if isinstance(value, str) else value

    messages = (Message(m.role, hidden(m.content, m.role == "assistant"), hidden(m.extra)) for m in prompt.messages)
    return replace(prompt, messages=tuple(messages), prefill=hidden(prompt.prefill, True), tools=hidden(prompt.tools))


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
    # A template may well leave out what the model once thought.
    text = "".join(one.content or "" for one in prompt.messages if one.role != "assistant")
    text += replies.MARKERS.sub("", prompt.prefill)
    text = text.replace(table.tokenizer.unk_token or "", "") if prompt.raw else text
    if lost := sorted(char for char in set(text) if not char.isspace() and not letters(char) <= kept):
        listed = ", ".join(map(repr, lost[:12])) + (" and more" if lost[12:] else "")
        warn(f"The model will not see {listed}: its tokenizer drops them or reads them as unknown.")


def _warn_of_unused(table: TokenTable, prompt: Prompt) -> None:
    template = _template(table, prompt)
    for name in prompt.chat_options or ():
        if name not in template:
            cause = "its chat template does not use that" if template else "that takes a chat template"
            warn(f"The model will not see `{name}`: {cause}.")
    if template and prompt.messages[-1].role == "assistant" and not prompt.messages[-1].extra:
        warn("The last message is the assistant's, and a new turn opens after it. To go on with it, use --prefill.")


def prefill_to_reply(table: TokenTable, prompt: Prompt) -> str:
    """The prefill after which the reply begins. It is empty unless the template ends in a thought or a header."""
    if not uses_template(table, prompt):
        return ""
    before = str(_render(table, prompt))
    closer = _closer_needed(before)
    if closer:
        return closer + "\n\n"
    missing = _rest_of_header(table, prompt, before)
    return missing if replies.FINAL_HEADER in missing else ""


def _closer_needed(rendered: str) -> str | None:
    """What closes the thought that the template has opened."""
    opening = replies.opening_of(rendered, "")
    return next((closer for opener, closer in replies.THOUGHT_MARKERS.items() if opening.startswith(opener)), None)


def _placed_prefill(table: TokenTable, prompt: Prompt, rendered: str) -> str:
    """What follows the template's last character, so that the prefill begins the reply unless it says otherwise."""
    start = prompt.prefill.lstrip()
    closer = _closer_needed(rendered)
    if closer:
        opener = replies.opening_of(rendered, "")
        if start.startswith(opener):  # it is meant to begin the thought
            return start.removeprefix(opener)
        return prompt.prefill if closer in start else f"{closer}\n\n{prompt.prefill}"
    missing = _rest_of_header(table, prompt, rendered)
    if replies.MARKERS.match(start) or start.startswith(("to=", missing.strip() or "to=")):
        return prompt.prefill
    return missing.removesuffix(prompt.prefill.removesuffix(start)) + prompt.prefill


def _rest_of_header(table: TokenTable, prompt: Prompt, before: str) -> str:
    """What the template writes between the end of the prompt and the first word of a finished reply."""
    reply = _STAND_IN.format("reply")
    whole = _render(table, replace(prompt, messages=(*prompt.messages, Message("assistant", reply))))
    if not (isinstance(whole, str) and whole.startswith(before) and reply in whole):
        # A finished reply may change how earlier turns are written. A lone question then shows the header.
        lone = replace(prompt, messages=(Message("user", "Hi"),))
        its_text = str(_render(table, lone))
        ends_alike = len(prompt.messages) > 1 and its_text[-_HEADER_LENGTH:] == before[-_HEADER_LENGTH:]
        return _rest_of_header(table, lone, its_text) if ends_alike else ""
    missing = whole[len(before) : whole.index(reply)]
    is_only_an_empty_thought = not replies.parse(missing + "?").reply.removesuffix("?").strip()
    return "" if is_only_an_empty_thought and replies.FINAL_HEADER not in missing else missing
