"""The models that answer a host's calls. Once its engine runs, only the engine's thread may use them."""

from dataclasses import replace

from cftokens.backends.protocol import Model
from cftokens.engine.arm import Request
from cftokens.engine.counterfactuals import expected_tokens
from cftokens.engine.session import Session, Setup
from cftokens.episodes.overrides import overridden
from cftokens.episodes.script import CallPlan
from cftokens.options.names import LoadOptions
from cftokens.options.settings import Settings
from cftokens.records.episode import CallKey
from cftokens.records.question import Question
from cftokens.records.trace import ModelInfo
from cftokens.server.api.served_model import ServedModel


class Responders:
    def __init__(self, session: Session, load: LoadOptions, rivals: int) -> None:
        self._session = session
        self._load = load
        self._rivals = rivals
        self._served: dict[Model | ModelInfo, ServedModel] = {}

    def served(self, model: Model | ModelInfo) -> ServedModel:
        if model in self._served:
            return self._served[model]
        if isinstance(model, ModelInfo):
            as_it_was = replace(self._load.without_variant(), int8_threshold=None)
            self._served[model] = self.served(self._session.pool.get(model, as_it_was, role=None))
        else:
            self._served[model] = ServedModel(self._session, model, Setup(Settings(), self._load), self._rivals)
        return self._served[model]

    def request(self, plan: CallPlan, key: CallKey, question: Question) -> Request:
        """An `InputError` or a `Refusal` from here is the fault of the program's request, if the model is loaded."""
        served = self.served(plan.model)
        return served.request(overridden(question, plan.overrides), key.seed(plan.overrides.seed))


def edited(request: Request, plan: CallPlan) -> Request:
    """The request, with the beginning that the plan forces."""
    if plan.edit is None:
        return request
    edit, origin, noise = plan.edit
    forced = edit.forced(request.arm.model, request.prompt)
    request.check_allowed([token for token, _ in forced], "The edited reply")
    length = len(edit.forced_text)
    return replace(request, forced=forced, forced_length=length, start=edit.start, origin=origin, inherited=noise)


def with_recorded_as_draft(request: Request, plan: CallPlan) -> Request:
    """Under the same noise, a reply is likely to begin as the recorded one did. That is quicker to check."""
    recorded = plan.recorded
    if recorded is None or (recorded.seed, recorded.prompt) != (request.seed, request.prompt):
        return request
    return replace(request, expected=expected_tokens(recorded, request.arm.model))
