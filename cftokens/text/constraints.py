"""What a reply must look like, as a grammar in llguidance's dialect of Lark. No model is needed here.

Every constraint becomes some rules, of which the one named `reply` stands for the whole reply.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import llguidance

from cftokens.base.errors import InputError
from cftokens.base.option import check_text
from cftokens.base.spelling import flag
from cftokens.text.schemas import MOST_CHARACTERS, check_schema, parse_schema, schema_text

#: The options that give a constraint. A text has one at most.
OPTIONS = ("schema", "pattern", "one_of", "grammar")

MOST_PATTERN_CHARACTERS = 100_000
MOST_CHOICES = 10_000

#: Left to itself, llguidance allows only the usual spelling of forced text, which changes the distribution.
HEADER = '%llguidance {"no_forcing": true}\n'
#: Without a bound, a model that dislikes the format writes spaces until it is cut off.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,64}"
_MARKER = re.compile(r"<marker:([0-9a-f]+)>")


@dataclass(frozen=True)
class Constraint:
    #: One of `OPTIONS`, and that option's value.
    option: str
    value: str | tuple[str, ...]

    def rules(self, strips_space: bool = False) -> str:
        """With `strips_space`, a space that the first token begins with is no part of the reply."""
        space = '" "? ' if strips_space else ""
        if isinstance(self.value, tuple):
            return _text_rules(_choices(self.value), strips_space)
        if self.option == "pattern":
            return _text_rules(_pattern(self.value), strips_space)
        if self.option == "schema":
            return f"reply: {space}{json_rule(parse_schema(self.value), coerce_one_of=True)}\n"
        return f"reply: {space}call\n{self.value}\n"

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def check(self) -> None:
        """Refuse what llguidance cannot compile, with its reason."""
        matcher = self._byte_matcher()
        matcher.compute_bitmask()
        if is_dead_end(matcher):
            raise InputError(f"No text fits this {flag(self.option)}. Loosen it.")
        if matcher.is_error():
            raise self.refusal(matcher)

    def refusal(self, matcher: llguidance.LLMatcher) -> InputError:
        """llguidance's reason, without the lines of our grammar that it quotes."""
        reason = re.split(r"\n\s*\d+ \| |\n?<state>", matcher.get_error())[0]
        reason = re.sub(r"^at \d+\(\d+\): ", "", reason)
        reason = re.sub(r"regex parse error:\n.*\nerror: ", "", reason, flags=re.DOTALL)
        reason = " ".join(reason.split()).rstrip(".")
        if len(reason) > 400:
            reason = f"{reason[:200]} … {reason[-200:]}"
        remedy = "Change that part of it"
        if "does not fetch" in reason:
            remedy = "A `$ref` is never fetched, so copy what it points to into `$defs`"
        if "coerce_one_of" in reason:
            remedy = "Write `anyOf` in place of `oneOf`"
        name = "The tools' schemas" if self.option == "grammar" else flag(self.option)
        return InputError(f"{name} cannot be used. llguidance says: {reason}. {remedy}.")

    def can_begin_with(self, text: str) -> bool:
        data = list(text.encode())
        return self._byte_matcher().try_consume_tokens(data) == len(data)

    def fits(self, reply: str) -> bool:
        matcher = self._byte_matcher()
        data = list(reply.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting() and self.fits_one_of(reply)

    def fits_one_of(self, reply: str) -> bool:
        """The grammar takes `oneOf` for `anyOf`. So a whole reply is checked: it may fit two of the alternatives."""
        if self.option != "schema" or '"oneOf"' not in self.value:
            return True
        import jsonschema  # slow to import

        try:
            return jsonschema.Draft202012Validator(parse_schema(str(self.value))).is_valid(json.loads(reply))
        except (ValueError, re.error):
            return False

    def _byte_matcher(self) -> llguidance.LLMatcher:
        """For a tokenizer whose tokens are the 256 bytes."""
        return self._compiled().deep_copy()

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def _compiled(self) -> llguidance.LLMatcher:
        grammar = with_markers(f"{HEADER}start: reply\n{self.rules()}", {})
        return llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0)


def is_dead_end(matcher: llguidance.LLMatcher) -> bool:
    """Whether the text is not yet valid, and no token can take it further."""
    return "NoExtensionBias" in matcher.get_error()


def constraint_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """All of `OPTIONS`, if any is given. So one constraint replaces another, and an empty one removes it."""
    named = [name for name in OPTIONS if name in given]
    if not named:
        return {}
    options: dict[str, Any] = {"schema": None, "pattern": None, "one_of": (), "grammar": None}
    for name in named:
        if not is_empty(given[name]):
            options[name] = schema_text(given[name]) if name == "schema" else given[name]
    return options


def is_empty(value: Any) -> bool:
    return value in ("", [], (), [""], ("",))


def json_rule(schema: Any, **guidance: bool) -> str:
    """In a grammar: JSON that fits the schema. `guidance` holds llguidance's options."""
    check_schema(schema)
    own = schema.get("x-guidance", {})
    if isinstance(own, dict):
        schema = schema | {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE} | _escapes() | guidance | own}
    return "%json " + _escaped(schema)


@functools.cache
def _escapes() -> dict[str, Any]:
    """By itself, llguidance takes \\u only for control characters, so the rest of a letter's escape would be forced.

    The release that vLLM pins cannot allow the others. There no \\u is allowed, and the model writes the letter.
    """
    general = {"json_allow_general_unicode_escapes": True}
    is_known = not llguidance.LLMatcher.validate_grammar("start: %json " + json.dumps({"x-guidance": general}))
    return general if is_known else {"json_allowed_escapes": 'nrbtf\\"'}


def literal(text: str) -> str:
    """In a grammar: this very text, in any spelling."""
    return _escaped(text)


def marker(text: str) -> str:
    """In a grammar's rule: the model's special token of this name, or the text itself if it has no such token."""
    return f"<marker:{text.encode().hex()}>"


def with_markers(grammar: str, special_ids: Mapping[str, int]) -> str:
    """The grammar for one model. A stored one names its markers, since token ids mean nothing to another."""

    def resolved(found: re.Match[str]) -> str:
        text = bytes.fromhex(found[1]).decode()
        return f"<[{special_ids[text]}]>" if text in special_ids else literal(text)

    return _MARKER.sub(resolved, grammar)


def _escaped(value: Any) -> str:
    """JSON in which a user's text cannot be taken for a marker."""
    return json.dumps(value).replace("<", r"\u003c")


def _text_rules(terminal: str, strips_space: bool) -> str:
    if not strips_space:
        return f"reply: REPLY\nREPLY: {terminal}\n"
    return f'reply: SPACED\nSPACED: " " REPLY | (REPLY & ~/ (?s:.*)/)\nREPLY: {terminal}\n'


def _pattern(pattern: str) -> str:
    if len(pattern) > MOST_PATTERN_CHARACTERS:
        raise InputError(
            f"--pattern has {len(pattern):,} characters, and the limit is {MOST_PATTERN_CHARACTERS:,}. Shorten it."
        )
    return "/" + llguidance.regex_to_lark(pattern).replace("<marker:", r"<marke[r]:") + "/"


def _choices(texts: tuple[str, ...]) -> str:
    if len(texts) > MOST_CHOICES or sum(map(len, texts)) > MOST_CHARACTERS:
        raise InputError(
            f"--one-of takes up to {MOST_CHOICES:,} texts, with {MOST_CHARACTERS:,} characters in all. Give fewer."
        )
    return " | ".join(literal(check_text(text, "--one-of")) for text in texts)


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
