"""Giving each call of an episode its key, and with that its noise. No key serves twice."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from rapidfuzz.distance import Indel

from cftokens.episodes.luck import Luck, differences
from cftokens.episodes.script import Script
from cftokens.records.episode import CallKey
from cftokens.records.episode_comparison import said
from cftokens.records.question import Question
from cftokens.records.trace import Trace
from cftokens.text.numbered_words import without_numbers

#: A recorded call is no match if it differs in more than this share of its words, or nearly as many as the next one.
_CLOSE, _CLEARLY_CLOSER = 0.8, 0.8
_WORDS_COMPARED = 4000


class CallKeys:
    """Calls are alike if their keys differ only in `repeat`. They take their keys in the order of their arrival.

    That order can vary between parallel calls. So a program that repeats a recording gets, for a recorded request, the
    recorded key. That ends once a reply has differed: its requests then depend on the noise, and must not choose it.
    """

    def __init__(self, script: Script) -> None:
        self.luck = Luck()
        self._script = script
        self._repeats = script.is_repeat
        self._used: set[CallKey] = set()
        #: By the first key of the calls that are alike.
        self._lowest_unused: Counter[CallKey] = Counter()
        #: The recorded calls that no call has taken the place of, in their order.
        self._unmatched = {key: plan.question for key, plan in script.plans.items() if plan.question}
        self._replies: list[str] = []

    def take(self, live: Question) -> tuple[CallKey, Question]:
        """The call's key, and its question with any recorded words."""
        key = self._recorded_key(live) if self._repeats else None
        if key is not None:
            question = self._unmatched[key]
            self.luck.learn(live, question)
        else:
            question = self.luck.as_recorded(live)
            key = self._next_unused(CallKey.of(question))
            if key not in self._unmatched:
                key = self._closest(question, key.turn) or key
        self._unmatched.pop(key, None)
        self._used.add(key)
        return key, question

    def note_reply(self, trace: Trace, recorded: Trace | None) -> None:
        """The program has been given this reply."""
        self._replies.append(trace.reply)
        if recorded is None or (said(trace), trace.tool_calls) != (said(recorded), recorded.tool_calls):
            self._repeats = False

    def _recorded_key(self, live: Question) -> CallKey | None:
        """Of the same request, or else of the one that differs in the fewest clocks and ids."""
        same = next((key for key, then in self._unmatched.items() if then == live), None)
        if same or not self._script.is_same_program:
            return same
        found = {key: differences(live, then) for key, then in self._unmatched.items()}
        new = {key: len(set(pairs) - self.luck.pairs.keys()) for key, pairs in found.items() if pairs is not None}
        return min(new, key=new.__getitem__, default=None)

    def _next_unused(self, first: CallKey) -> CallKey:
        while (key := replace(first, repeat=self._lowest_unused[first])) in self._used:
            self._lowest_unused[first] += 1
        return key

    def _closest(self, question: Question, turn: int) -> CallKey | None:
        """A chain quotes a reply in its next prompt, and so gives that call a key that the recording lacks."""
        candidates = [key for key in self._unmatched if key.turn == turn]
        if not candidates:
            return None
        own = _own_words(question, self._replies)
        distances = {key: Indel.distance(own, self._recorded_words[key]) for key in candidates}
        best = min(candidates, key=distances.__getitem__)
        its_words = self._recorded_words[best]
        # The steps of a loop are alike but for their numbers, and are matched in their order.
        shape = without_numbers(" ".join(its_words))
        rivals = (key for key in candidates if _CLEARLY_CLOSER * distances[key] < distances[best])
        is_clear = all(without_numbers(" ".join(self._recorded_words[key])) == shape for key in rivals)
        return best if is_clear and distances[best] <= _CLOSE * (len(own) + len(its_words)) else None

    @cached_property
    def _recorded_words(self) -> dict[CallKey, list[str]]:
        words: dict[CallKey, list[str]] = {}
        replies: list[str] = []
        for key, plan in self._script.plans.items():
            assert plan.question and plan.recorded
            words[key] = _own_words(plan.question, replies)
            replies.append(plan.recorded.reply)
        return words


def _own_words(question: Question, replies: Iterable[str]) -> list[str]:
    """Those that the program wrote, and not the model."""
    text = " ".join(message.content or "" for message in question.prompt.messages if message.role != "assistant")
    for reply in sorted({reply.strip() for reply in replies}, key=len, reverse=True):
        if reply and reply in text:
            text = re.sub(rf"(?<!\w){re.escape(reply)}(?!\w)", " ", text)
    words = text.split()
    return words[: _WORDS_COMPARED // 2] + words[_WORDS_COMPARED // 2 :][-_WORDS_COMPARED // 2 :]
