"""A program's own luck: its clocks and random ids. The model is shown the recorded words in their place."""

from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from cftokens.episodes.masking import each_text, with_texts_changed
from cftokens.records.question import Question
from cftokens.records.trace import Trace
from cftokens.text.numbered_words import differing_words, with_words
from cftokens.text.prompt import Message

#: A word as long as this is taken to mean the same wherever it stands. A shorter one is replaced only in its message.
_LONG = 6

#: A live word, and the recorded one.
Pair = tuple[str, str]


class Luck:
    """That of one execution."""

    def __init__(self) -> None:
        self.pairs: dict[Pair, None] = {}
        #: For a live message or list of tools, as JSON: the recorded one.
        self._parts: dict[bytes, Any] = {}
        self._recorded_words: dict[str, str] = {}
        self._live_words: dict[str, str] = {}

    def as_recorded(self, question: Question) -> Question:
        """With the recorded words that are known so far."""
        if not self.pairs:
            return question
        tools, *messages = (
            self._parts.get(orjson.dumps(part)) or each_text(part, self.text_as_recorded) for part in _parts(question)
        )
        prompt = replace(question.prompt, messages=tuple(Message(*message) for message in messages), tools=tools)
        return replace(question, prompt=prompt)

    def text_as_recorded(self, text: str) -> str:
        return with_words(text, self._recorded_words)

    def as_live(self, trace: Trace) -> Trace:
        """The reply as the program is to get it, so that its tools know the ids in it."""
        return with_texts_changed(trace, partial(with_words, replacements=self._live_words))

    def learn(self, live: Question, recorded: Question) -> None:
        """They must be alike but for words that hold a digit."""
        for ours, theirs in zip(_parts(live), _parts(recorded), strict=True):
            pairs = _pairs(ours, theirs) or []
            if pairs:
                self._parts[orjson.dumps(ours)] = theirs
            self.pairs |= dict.fromkeys(pairs)
            for live_word, recorded_word in pairs:
                if min(len(live_word), len(recorded_word)) >= _LONG:
                    self._recorded_words.setdefault(live_word, recorded_word)
                    self._live_words[recorded_word] = live_word


def differences(live: Question, recorded: Question) -> list[Pair] | None:
    """None unless two questions are alike but for words that hold a digit."""
    if len(live.prompt.messages) != len(recorded.prompt.messages):
        return None
    with_its_texts = replace(live.prompt, messages=recorded.prompt.messages, tools=recorded.prompt.tools)
    if replace(live, prompt=with_its_texts) != recorded:
        return None
    return _pairs(_parts(live), _parts(recorded))


def _parts(question: Question) -> list[Any]:
    return [question.prompt.tools, *([one.role, one.content, one.extra] for one in question.prompt.messages)]


def _pairs(live: Any, recorded: Any) -> list[Pair] | None:
    if live == recorded:
        return []
    if isinstance(live, str) and isinstance(recorded, str):
        return differing_words(live, recorded)
    if isinstance(live, dict) and isinstance(recorded, dict) and list(live) == list(recorded):
        live, recorded = list(live.values()), list(recorded.values())
    if not (isinstance(live, list) and isinstance(recorded, list) and len(live) == len(recorded)):
        return None
    pairs = []
    for found in map(_pairs, live, recorded):
        if found is None:
            return None
        pairs += found
    return pairs
