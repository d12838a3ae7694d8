"""A study's scorer and its judge. What costs time or money is asked once, and kept in the study's ledger."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cftokens.backends.pool import ModelLike, ModelPool, is_name
from cftokens.core.errors import warn
from cftokens.core.keys import key_of
from cftokens.core.names import LoadOptions
from cftokens.core.progress import show_progress
from cftokens.datasets.items import Item
from cftokens.scoring.function_identity import identity_of
from cftokens.scoring.ledger import Ledger
from cftokens.scoring.scorers import BUILT_IN, Judge, built_in, is_built_in, make_judge, make_scorer
from cftokens.scoring.user_functions import load_function
from cftokens.scoring.verdicts import Case, KeptAnswers

#: A built-in scorer's name, module:function, or the function itself.
Function = str | Callable[..., Any]
#: Gives the cases afresh each time, since they may be too many to hold.
Cases = Callable[[], Iterator[Case]]


class Grader:
    """Making one imports the user's functions, and loads no weights."""

    def __init__(
        self, scorer: Function, judge: Function | None, judge_model: ModelLike, pool: ModelPool, load: LoadOptions
    ) -> None:
        self.scorer_name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
        self._scorer = scorer if is_built_in(scorer) else load_function(scorer, "scorer", BUILT_IN)
        self._judge = load_function(judge, "judge") if judge else None
        self._judge_model = judge_model
        self._pool = pool
        self._load = load
        if is_name(judge_model):
            pool.checkpoint(load.name(str(judge_model)), load)

    def check(self, items: Sequence[Item]) -> None:
        """Refuse an answer that the scorer cannot use, before any text is generated."""
        make_scorer(self._scorer, list(items))

    def scores(self, cases: Cases, ledger: Ledger) -> list[float | None]:
        """One for each case. It is None where the scorer finds no answer."""
        check = built_in(self._scorer)
        if check:
            return [check(text, item) for item, (text,) in cases()]
        kept = KeptAnswers(ledger, identity_of(self._scorer))
        kept.ask_function(make_scorer(self._scorer, []), cases())
        return [kept(item, *texts) for item, texts in cases()]

    def judge(self, cases: Cases, ledger: Ledger, progress: bool) -> Judge | None:
        """A judge with a verdict on every case. If none was named, the last one's verdicts stand, if they suffice."""
        identity = self._judge_identity(ledger)
        if identity is None:
            return None
        if ledger.get("judge") != identity:
            ledger["judge"] = identity
        kept = KeptAnswers(ledger, identity)
        missing = sum(1 for _ in kept.missing(cases()))
        if missing and self._judge:
            kept.ask_function(make_judge(self._judge), cases())
        elif missing and self._judge_model is not None:
            model = self._pool.get(self._judge_model, self._load)
            show_progress("Judging", missing, kept.ask_model(model, cases()), progress)
        elif missing:
            warn(f"The verdicts are kept, but {missing:,} pairs have none. Name the judge again to have them reported.")
            return None
        return lambda a, b, item: int(kept(item, a, b))

    def _judge_identity(self, ledger: Ledger) -> str | None:
        if self._judge:
            return identity_of(self._judge)
        if self._judge_model is not None:
            return key_of(self._pool.identity(self._judge_model, self._load))
        return ledger.get("judge")
