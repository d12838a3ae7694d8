"""Cross-scoring a program's episodes.

An episode's probability is the product over its calls, times that of all that the program did. The program's part is
the same under both arms, and so cancels, as long as the program learns nothing of the model but its replies.
"""

from dataclasses import replace
from functools import cached_property
from typing import Self

from cftokens.base.errors import Error
from cftokens.base.keys import key_of
from cftokens.base.serialization import to_data
from cftokens.engine.arm import Arm
from cftokens.episodes.overrides import overridden, settings_of
from cftokens.evaluation.cross_arms import Call, CrossArm, obstacle_between, obstacle_in_arms
from cftokens.evaluation.selection import Selection
from cftokens.options.settings import Settings
from cftokens.records.episode import Overrides
from cftokens.records.question import Question
from cftokens.records.record import StoredCall, StoredEpisode
from cftokens.runs.opening import PromptRun
from cftokens.runs.program_plan import ProgramPlan
from cftokens.server.api.questions import prompt_for, settings_for
from cftokens.text.table import TokenTable


class ProgramArm(CrossArm):
    def __init__(self, run: PromptRun, selection: Selection) -> None:
        assert isinstance(run.plan, ProgramPlan)
        self.name = run.file.path.stem
        self.prompts = len(selection.prompts)
        self._run = run
        self._plan = run.plan
        self._selection = selection

    def obstacle(self, first: Self) -> str | None:
        if self._plan.program.words != first._plan.program.words:
            return "the arms run different programs"
        for prompt in range(self.prompts):
            for a, b in zip(first._episodes(prompt), self._episodes(prompt), strict=True):
                reason = _obstacle_in(a) or _obstacle_in(b) or _obstacle_between(a, b)
                if reason:
                    return reason
        try:
            _ = self._table, first._table
        except Error as error:
            return f"a model cannot score the texts: {error.message}"
        return None

    def calls(self, prompt: int, writer: Self) -> list[list[Call]]:
        own = self._episodes(prompt)
        overrides = replace(self._plan.overrides(self._selection.prompts[prompt], 0), seed=0)
        # The probabilities that the arm gave to its first episode stand for any hooks on its model.
        logprobs = [[step.logprob for step in call.steps] for call in own[0].calls]
        arm = key_of(self._run.file.path.name, to_data(own[0].model), to_data(overrides), logprobs)
        rows = []
        for episode in own if writer is self else writer._episodes(prompt):
            pairs = zip(episode.requests, episode.calls, strict=True)
            rows.append([self._call(written, request.question, overrides, arm) for request, written in pairs])
        return rows

    def load(self, settings: Settings) -> Arm:
        with self._run.checking():
            return self._plan.arm_with(settings)

    @cached_property
    def _table(self) -> TokenTable:
        return self._plan.table()

    def _episodes(self, prompt: int) -> list[StoredEpisode]:
        return [row.episode for row in self._selection.rows(self._run, prompt) if row.episode]

    def _call(self, written: StoredCall, asked: Question, overrides: Overrides, arm: str) -> Call:
        question = overridden(asked, overrides)
        prompt = prompt_for(question, self._table)
        settings = settings_for(question, Settings(), self._table)
        return Call(written, prompt, settings, key_of(arm, to_data(asked)))


def _obstacle_in(episode: StoredEpisode) -> str | None:
    if episode.finish_reason in ("timeout", "max_output"):
        return "a program was stopped at a limit, so its episode depended on the machine's speed"
    if episode.abandoned:
        return "a program did not wait for a reply, so its episode depended on the model's speed"
    if episode.refusals:
        return "a request was refused, which the other arm might have answered"
    if any(request.question.top_logprobs is not None for request in episode.requests):
        return "the program reads log-probabilities, so it learns more of a model than its replies"
    return None


def _obstacle_between(a: StoredEpisode, b: StoredEpisode) -> str | None:
    if a.prompt != b.prompt:
        return "the arms give the program different prompts"
    if bool(a.calls) != bool(b.calls):
        return "the program called only one arm's model, so it does not act on the replies alone"
    for request_a, request_b, call_a, call_b in zip(a.requests, b.requests, a.calls, b.calls, strict=False):
        reason = obstacle_between(call_a, call_b) if request_a.question == request_b.question else None
        if reason:
            return reason
    return obstacle_in_arms((a.model, b.model), (settings_of(a.overrides), settings_of(b.overrides)))
