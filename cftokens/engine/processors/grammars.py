"""A constraint's grammar for one model and one prompt: first any thinking, and then the reply."""

import functools
import re
import weakref
from dataclasses import dataclass

import llguidance

from cftokens.backends.protocol import Model, Tokens
from cftokens.base.errors import InputError, warn
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text import entries, replies
from cftokens.text.chat_template import uses_template
from cftokens.text.constraints import HEADER, Constraint, literal, marker, with_markers
from cftokens.text.prompt import Prompt
from cftokens.text.replies.markers import CHANNEL, MESSAGE, THOUGHT_MARKERS

#: In gpt-oss, these end one message of a turn and begin the next.
_END, _START = "<|end|>", "<|start|>"
_TERMINALS = "THOUGHT: /(?s:.*)/\nTHOUGHT_GAP: /[ \\n]{1,4}/\n"


class _Vocabulary:
    """A model's tokens, in the form that llguidance reads. It then serves every backend."""

    bos_token_id = None

    def __init__(self, columns: LogitColumns) -> None:
        table = columns.table
        self.stop_ids = sorted(token for token in table.stop_ids if token < columns.width)
        self.tokens = [table.pieces.get(token, b"") for token in range(columns.width)]
        #: By name. No text of a grammar matches one of these.
        self.special_ids = {name: token for token, name in table.markers.items() if token < columns.width}
        self.special_token_ids = [*self.special_ids.values(), *self.stop_ids]
        for token in self.special_token_ids:
            self.tokens[token] = table.spellings[token].encode()
        self.eos_token_id = self.stop_ids[0]
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.stop_ids)

    def __call__(self, text: bytes) -> Tokens:
        """llguidance asks for the usual spelling of a text only where it forces one, which we have turned off."""
        return []


_vocabularies: weakref.WeakKeyDictionary[LogitColumns, _Vocabulary] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Beginning:
    """All that a prompt has to do with the grammar."""

    #: The rule `start`, and any others that it needs besides `reply`.
    rules: str
    strips_space: bool


def matcher_for(model: Model, constraint: Constraint, prompt: Prompt, prompt_ids: Tokens) -> llguidance.LLMatcher:
    """It has seen no token. Many texts share it, so each must work on a copy."""
    if model.columns not in _vocabularies:
        if not any(token < model.columns.width for token in model.table.stop_ids):
            raise InputError(f"{model.info.label} has no stop token to end a constrained reply. Drop the constraint.")
        _vocabularies[model.columns] = _Vocabulary(model.columns)
    if constraint.option == "schema" and prompt.prefill.lstrip().startswith(("{", "[{", '["')):
        warn("The JSON of --schema begins after the --prefill, which seems to begin some too. Drop the prefill.")
    vocabulary = _vocabularies[model.columns]
    beginning = _Beginning(_start_rules(model, constraint, prompt, prompt_ids), model.strips_space(prompt))
    return _compiled(vocabulary, constraint, beginning)


@functools.lru_cache(maxsize=16)
def _compiled(vocabulary: _Vocabulary, constraint: Constraint, beginning: _Beginning) -> llguidance.LLMatcher:
    grammar = HEADER + beginning.rules + _TERMINALS + constraint.rules(beginning.strips_space)
    matcher = llguidance.LLMatcher(vocabulary.tokenizer, with_markers(grammar, vocabulary.special_ids), log_level=0)
    if matcher.is_error():
        raise constraint.refusal(matcher)
    return matcher


def _start_rules(model: Model, constraint: Constraint, prompt: Prompt, prompt_ids: Tokens) -> str:
    table = model.table
    special_ids = _vocabularies[model.columns].special_ids
    prompt_end = table.shown(prompt_ids[-len(prompt.prefill.encode()) - 16 :])
    opening = replies.opening_of(prompt_end, prompt.prefill)
    in_thought = not replies.parse("?", opening).reply
    may_think = uses_template(table, prompt) and not prompt.prefill

    if CHANNEL in special_ids and MESSAGE in special_ids and (in_thought or may_think):
        return _channel_rules(constraint, in_thought)
    for opener, closer in THOUGHT_MARKERS.items():
        thought = _thought_rules(closer, closer in special_ids)
        if in_thought and opener in opening:
            return f"start: thought reply\n{thought}"
        # A model that has a token for it may open a thought itself, unless the template has just closed one.
        own = table.ids_of.get(entries.control(opener)) or table.ids_of.get(entries.text(opener.encode()))
        if may_think and own and own[0] < model.columns.width and not prompt_end.rstrip().endswith(closer):
            return f"start: (<[{own[0]}]> thought)? reply\n{thought}"
    return "start: reply\n"


def _thought_rules(closer: str, is_special: bool) -> str:
    """The rest of a thought that is open, and the blank line after it."""
    if is_special:
        return f"thought: THOUGHT {marker(closer)} THOUGHT_GAP?\n"
    ending = llguidance.regex_to_lark(re.escape(closer))
    return f"thought: thought_text THOUGHT_GAP?\nthought_text[lazy]: /(?s:.*){ending}/\n"


def _channel_rules(constraint: Constraint, in_thought: bool) -> str:
    rest_of_thought = f"THOUGHT {marker(_END)} {marker(_START)} {literal('assistant')}"
    thought = f"({marker(CHANNEL)} {literal('analysis')} {marker(MESSAGE)} {rest_of_thought})?"
    header = f"{marker(CHANNEL)} {literal('final')} {marker(MESSAGE)}"
    if constraint.option == "grammar":  # a tool call has a header of its own
        header = ""
    return f"start: {rest_of_thought if in_thought else thought} {header} reply\n"
