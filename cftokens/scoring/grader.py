"""A study's scorer and its judge. What costs time or money is asked once, and kept in the study's ledger."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cftokens.backends.pool import ModelLike, ModelPool, is_name
from cftokens.base.errors import InputError, Note, warn
from cftokens.base.keys import key_of
from cftokens.base.option import check_text
from cftokens.base.progress import show_progress
from cftokens.datasets.items import Item
from cftokens.options.names import LoadOptions
from cftokens.scoring.judge_model import JudgeModel
from cftokens.scoring.ledger import Ledger
from cftokens.scoring.reuse import Reuse
from cftokens.scoring.scorers import BUILT_IN, Judge, built_in, is_built_in, make_judge, make_scorer
from cftokens.scoring.trial import try_scorer
from cftokens.scoring.user_functions import load_function
from cftokens.scoring.verdicts import Case, KeptAnswers

#: A built-in scorer's name, module:function, or the function itself.
Function = str | Callable[..., Any]
#: Gives the cases afresh each time, since they may be too many to hold.
Cases = Callable[[], Iterator[Case]]


class Grader:
    """Making one imports the user's functions, and loads no weights."""

    def __init__(
        self,
        scorer: Function,
        judge: Function | None,
        judge_model: ModelLike,
        pool: ModelPool,
        load: LoadOptions,
        rescore: bool = False,
        rubric: str | None = None,
        is_gated: bool = False,
        role: str = "scorer",
    ) -> None:
        """Under a gate, the scores of an unfinished command do not count: what they rest on may have changed."""
        if rubric is not None:
            _check_rubric(rubric, judge_model)
        self._rubric = rubric
        self.scorer_name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
        self.built_in_name = str(scorer) if is_built_in(scorer) else None
        self._scorer = scorer if is_built_in(scorer) else load_function(scorer, "scorer", BUILT_IN)
        self._judge = load_function(judge, "judge") if judge else None
        self._judge_model = judge_model
        self._pool = pool
        self._load = load
        if is_name(judge_model):
            pool.checkpoint(load.name(str(judge_model)), load)
        self._rescore = rescore
        self._score_reuse = None
        if not is_built_in(scorer):
            role = f"{role} {self.scorer_name}"
            self._score_reuse = Reuse.of_function(self._scorer, role, "scores", rescore, resumes=not is_gated)
        self._verdict_reuse = Reuse.of_function(self._judge, "judge", "verdicts", rescore) if self._judge else None

    def for_scorer(self, scorer: Function) -> "Grader":
        """One with another scorer, and no judge."""
        return Grader(scorer, None, None, self._pool, self._load, self._rescore, role="metric")

    def check(self, items: Sequence[Item]) -> None:
        """Refuse an answer that the scorer cannot use, before any text is generated."""
        make_scorer(self._scorer, list(items))
        try_scorer(self.built_in_name, items)

    def scores(self, cases: Cases, ledger: Ledger) -> list[float | None]:
        """One for each case. It is None where the scorer finds no answer."""
        check = built_in(self._scorer)
        if check:
            return [check(text, item) for item, (text,) in cases()]
        assert self._score_reuse
        self._score_reuse.begin(ledger)
        kept = KeptAnswers(ledger, self._score_reuse)
        kept.ask_function(make_scorer(self._scorer, []), cases())
        return [kept(item, *texts) for item, texts in cases()]

    def judge(self, cases: Cases, ledger: Ledger, progress: bool) -> Judge | None:
        """A judge with a verdict on every case. If none was named, the last one's verdicts stand, if they suffice."""
        reuse = self._verdict_reuse = self._verdict_reuse or self._reuse_without_function(ledger)
        if reuse is None:
            return None
        reuse.begin(ledger)
        if ledger.get("judge") != reuse.identity:
            ledger["judge"] = reuse.identity
        kept = KeptAnswers(ledger, reuse)
        missing = sum(1 for _ in kept.missing(cases()))
        if missing and self._judge:
            kept.ask_function(make_judge(self._judge), cases())
        elif missing and self._judge_model is not None:
            model = JudgeModel(self._pool.get(self._judge_model, self._load), self._rubric)
            show_progress("Judging", missing, kept.ask_model(model, cases()), progress)
        elif missing:
            warn(f"The verdicts are kept, but {missing:,} pairs have none. Name the judge again to have them reported.")
            return None
        return lambda a, b, item: int(kept(item, a, b))

    def tell_reuse(self) -> None:
        """Say how many of the scores and the verdicts so far an earlier call had made."""
        counts = [reuse.count for reuse in (self._score_reuse, self._verdict_reuse) if reuse and reuse.reused]
        if counts:
            warn(f"Reused {' and '.join(counts)} from an earlier call. --rescore makes them again.", Note)

    def _reuse_without_function(self, ledger: Ledger) -> Reuse | None:
        """That of the judge model, or else of the folder's last judge."""
        if self._judge_model is not None:
            model = self._pool.identity(self._judge_model, self._load)
            identity = key_of(model, self._pool.content_hash(self._judge_model, self._load), self._rubric)
            return Reuse(identity, "verdicts", not self._rescore)
        if "judge" not in ledger:
            return None
        if self._rescore:
            warn("--rescore cannot make the stored verdicts again, so they are left out. Name their judge again.")
            return None
        return Reuse(ledger["judge"], "verdicts")


def _check_rubric(rubric: str, judge_model: ModelLike) -> None:
    if not check_text(rubric, "--rubric").strip():
        raise InputError('--rubric is empty. Say what the judge is to look for, as in "Short and polite".')
    if judge_model is None:
        raise InputError("--rubric tells a judge model what to look for. Add --judge-model, or drop it.")
