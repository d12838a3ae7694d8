"""Giving each call of an episode its key, and with that its noise."""

from collections import Counter, defaultdict
from dataclasses import replace

from cftokens.episodes.script import Script
from cftokens.records.episode import CallKey
from cftokens.records.question import Question


class CallKeys:
    """Calls are alike if their keys differ only in `repeat`. They take their keys in the order of their arrival.

    That order can vary between parallel calls. So a program that repeats a recording gets, for a recorded request, the
    recorded key. That ends once it has met a change: its requests then depend on the noise, and must not choose it.
    """

    def __init__(self, script: Script) -> None:
        self._used: set[CallKey] = set()
        # Both of these go by the first key of the calls that are alike.
        self._lowest_unused: Counter[CallKey] = Counter()
        self._recorded: dict[CallKey, dict[CallKey, Question | None]] = defaultdict(dict)
        if script.is_repeat:
            for key, plan in script.plans.items():
                self._recorded[replace(key, repeat=0)][key] = plan.question

    def take(self, question: Question) -> CallKey:
        first = CallKey.of(question)
        recorded = self._recorded[first]
        key = next((key for key, then in recorded.items() if then == question), None) or self._next_unused(first)
        recorded.pop(key, None)
        self._used.add(key)
        return key

    def forget_recording(self) -> None:
        """The program has been given a reply that is not the recorded one."""
        self._recorded.clear()

    def _next_unused(self, first: CallKey) -> CallKey:
        while (key := replace(first, repeat=self._lowest_unused[first])) in self._used:
            self._lowest_unused[first] += 1
        return key
