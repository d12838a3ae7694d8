"""Which call of an episode decided its score? Each call is drawn afresh, and the program runs on from that reply."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from cftokens.attribution.call_results import ExplainedCall
from cftokens.base.errors import Error, warn
from cftokens.engine.arm import Request
from cftokens.engine.generation import generate
from cftokens.episodes.host import Host
from cftokens.episodes.notices import no_call_message
from cftokens.episodes.repeatability import unrepeatable
from cftokens.episodes.responders import Responders, edited
from cftokens.episodes.script import CallPlan, Script
from cftokens.evaluation.intervals import UNLIMITED, Estimate
from cftokens.records.episode import CallKey, Episode
from cftokens.records.episode_comparison import EpisodeComparison, said
from cftokens.records.trace import Trace
from cftokens.runs.seeds import sample_seed


@dataclass
class _Rival:
    """Another reply to a call. Draws that say the same share one, and so one execution of the program."""

    call: int
    plan: CallPlan
    draws: int = 0
    has_run: bool = False
    # Once the program has run. One that failed has no score.
    score: float | None = None
    text: str = ""
    has_lost_noise: bool = False


class CallAttribution:
    def __init__(
        self, episode: Episode, script: Script, score: Callable[[Episode], float | None], samples: int
    ) -> None:
        """`script` repeats the episode. `score` gives None for a program that failed."""
        self._episode = episode
        self._script = script
        self._scorer = score
        self._samples = samples
        self._keys: list[CallKey] = list(script.plans)
        #: A greedy call has no noise to draw afresh.
        self._sampled = [number for number, trace in enumerate(episode.calls) if trace.settings.temperature]
        self._rivals: dict[int, dict[object, _Rival]] = defaultdict(dict)
        self._draws = dict.fromkeys(self._sampled, 0)
        self._own_score = score(episode)
        self.executions = 0
        self.unrepeatable: str | None = None
        self.recorded_words: tuple[tuple[str, str], ...] = ()

    @property
    def score(self) -> float:
        return self._or_lowest(self._own_score)

    @property
    def planned_draws(self) -> int:
        return len(self._sampled) * self._samples

    @property
    def planned_executions(self) -> int:
        return 1 + sum(len(rivals) for rivals in self._rivals.values())

    def draw(self, responders: Responders, batch_size: int) -> Iterator[int]:
        """Write the other replies, which needs no program. Yields how many are done."""
        requests = (self._request(responders, *self._draw(number)) for number in range(self.planned_draws))
        for done, (number, trace) in enumerate(generate(requests, batch_size), 1):
            call, plan = self._draw(number)
            self._note_draw(call, plan, trace)
            yield done

    def execute(self, host: Host, jobs: int) -> Iterator[int]:
        """Run the program once as it was, and once for each other reply. Yields how many executions are done."""
        self._check_program(host.run_one(self._script))
        self.executions = 1
        yield self.executions
        rivals = [rival for call in self._sampled for rival in self._rivals[call].values()]
        scripts = (self._script_with(rival) for rival in rivals)
        for number, episode in host.run(scripts, jobs):
            rivals[number].score = self._scorer(episode)
            rivals[number].has_run = True
            rivals[number].text = episode.text
            rivals[number].has_lost_noise = EpisodeComparison(self._episode, episode).has_lost_noise
            self.executions += 1
            yield self.executions

    def calls(self) -> tuple[ExplainedCall, ...]:
        """The most decisive first. A call whose tries are not all finished is left out."""
        explained = [self._explained(call) for call in range(len(self._episode.calls)) if self._is_finished(call)]
        return tuple(sorted(explained, key=lambda one: -abs(one.effect)))

    def _check_program(self, again: Episode) -> None:
        """The user hears of trouble before the many executions, and not after them."""
        if not again.calls:
            raise Error(no_call_message(again))
        self.unrepeatable = unrepeatable(self._episode, again)
        self.recorded_words = again.recorded_words
        if not self.unrepeatable and self._scorer(again) != self._own_score:
            self.unrepeatable = (
                "The program is not repeatable: with every reply as recorded, its output got another score."
                " If it prints a log, use a scorer that reads only the answer."
            )
        if self.unrepeatable:
            warn(self.unrepeatable)

    def _draw(self, number: int) -> tuple[int, CallPlan]:
        """Which call a draw is for, and that call's plan with fresh noise."""
        place, sample = divmod(number, self._samples)
        call = self._sampled[place]
        plan = self._script.plans[self._keys[call]]
        seed = sample_seed(plan.overrides.seed, f"explain/{call}", sample)
        edit = plan.edit and plan.edit._replace(origin=None, noise=None)
        return call, replace(plan, overrides=replace(plan.overrides, seed=seed), edit=edit)

    def _request(self, responders: Responders, call: int, plan: CallPlan) -> Request:
        question = self._episode.requests[call].question
        return edited(responders.request(plan, self._keys[call], question), plan)

    def _note_draw(self, call: int, plan: CallPlan, trace: Trace) -> None:
        self._draws[call] += 1
        recorded = self._episode.calls[call]
        if said(trace) == said(recorded):
            return
        plan = replace(plan, reply=trace)
        rival = self._rivals[call].setdefault(said(trace), _Rival(call, plan))
        rival.draws += 1
        if plan.overrides.seed < rival.plan.overrides.seed:  # so it does not matter which draw finished first
            rival.plan = plan

    def _script_with(self, rival: _Rival) -> Script:
        return replace(self._script, plans={**self._script.plans, self._keys[rival.call]: rival.plan})

    def _is_finished(self, call: int) -> bool:
        if self._draws.get(call, self._samples) < self._samples:
            return False
        return all(rival.has_run for rival in self._rivals[call].values())

    def _explained(self, call: int) -> ExplainedCall:
        if call not in self._draws:
            return ExplainedCall(call, 0.0, (0.0, 0.0), 0.0)
        rivals = sorted(self._rivals[call].values(), key=lambda rival: rival.plan.overrides.seed)
        gaps = [self._gap(rival) for rival in rivals for _ in range(rival.draws)]
        changed = len(gaps) / self._samples
        estimate = self._estimate(gaps + [0.0] * (self._samples - len(gaps)))
        explained = ExplainedCall(call, float(estimate.mean), estimate.interval(), changed)
        explained = replace(explained, kept_noise=not any(rival.has_lost_noise for rival in rivals))
        if not any(gaps):
            return explained
        direction = np.sign(estimate.mean) or 1
        strongest = max(rivals, key=lambda rival: direction * self._gap(rival) * rival.draws)
        assert strongest.plan.reply
        return replace(explained, rival_reply=strongest.plan.reply.reply, rival_text=strongest.text)

    def _gap(self, rival: _Rival) -> float:
        return self.score - self._or_lowest(rival.score)

    def _or_lowest(self, score: float | None) -> float:
        """A program that failed gets the lowest score, as in a study."""
        return min([0.0, *self._scores()]) if score is None else score

    def _scores(self) -> list[float]:
        scores = [self._own_score, *(rival.score for rivals in self._rivals.values() for rival in rivals.values())]
        return [score for score in scores if score is not None]

    def _estimate(self, gaps: list[float]) -> Estimate:
        """Scores are taken to lie between 0 and 1 if all that were seen do, and otherwise within the range seen."""
        scores = [self.score, *(self.score - gap for gap in gaps), *self._scores()]
        values = np.array(gaps)[:, None]
        if min(scores) >= 0 and max(scores) <= 1:
            return Estimate.of(values, 1, (self.score - 1, self.score))
        return Estimate.of(values, max(scores) - min(scores), UNLIMITED)
