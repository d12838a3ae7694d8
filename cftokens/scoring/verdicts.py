"""Scores and verdicts that cost something are made once, and kept."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from cftokens.base.errors import Error
from cftokens.base.keys import key_of
from cftokens.datasets.items import Item
from cftokens.scoring.judge_model import JudgeModel
from cftokens.scoring.ledger import Ledger
from cftokens.scoring.reuse import Reuse
from cftokens.text import replies

#: A prompt, and the text or the two texts to give a number for.
Case = tuple[Item, tuple[str, ...]]

_TRIES = 3
_FAILURES_IN_A_ROW = 5
_CASES_AT_ONCE = 16


class KeptAnswers:
    """The scores or the verdicts of one function or model."""

    def __init__(self, ledger: Ledger, reuse: Reuse) -> None:
        self._ledger = ledger
        self._reuse = reuse

    def __call__(self, item: Item, *texts: str) -> float:
        return self._ledger[self._key((item, texts))]

    def missing(self, cases: Iterable[Case]) -> Iterator[Case]:
        return (case for case in cases if not self._reuse.finds(self._key(case), self._ledger))

    def ask_function(self, function: Callable[..., float], cases: Iterable[Case]) -> None:
        """`function` takes the texts and then the item. A failure is retried, and does not stop the other cases."""
        failures: list[Error] = []
        in_a_row = 0
        for item, texts in self.missing(cases):
            outcome = _tried(function, *texts, item)
            if isinstance(outcome, Error):
                failures.append(outcome)
                in_a_row += 1
            else:
                self._keep((item, texts), outcome)
                in_a_row = 0
            if in_a_row == _FAILURES_IN_A_ROW:
                break
        if failures:
            others = f", as did {len(failures) - 1} more" if failures[1:] else ""
            kept = "What was found is kept" if self._reuse.is_allowed else "The texts are kept"
            raise Error(f"{failures[0]} It failed {_TRIES} times{others}. {kept}: run again to go on.")

    def ask_model(self, judge: JudgeModel, cases: Iterable[Case]) -> Iterator[int]:
        """Yields how many are done."""
        waiting = self.missing(cases)
        done = 0
        while some := list(islice(waiting, _CASES_AT_ONCE)):
            for case, verdict in zip(some, judge.verdicts([item for item, _ in some]), strict=True):
                self._keep(case, verdict)
            done += len(some)
            yield done

    def _keep(self, case: Case, value: float) -> None:
        key = self._key(case)
        self._reuse.made.add(key)
        if self._ledger.get(key) != value:
            self._ledger[key] = value

    def _key(self, case: Case) -> str:
        item, texts = case
        facts = [self._reuse.identity, item.id, item.prompt, item.answer, repr(item.fields), texts, item.reply]
        # What a user saw is a fact of its own only where the texts do not give it.
        if item.seen and item.seen != tuple((replies.parse(text).reply,) for text in texts):
            facts.append(item.seen)
        return key_of(*facts)


def _tried(function: Callable[..., float], *arguments: Any) -> float | Error:
    for _ in range(_TRIES):
        try:
            return function(*arguments)
        except Error as error:
            failure = error
    return failure
