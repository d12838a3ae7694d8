"""A model behind the routes. It turns a client's question into a request for the engine."""

import functools
from dataclasses import replace

from cftokens.backends.protocol import Model
from cftokens.core.errors import InputError
from cftokens.core.prompt import Prompt
from cftokens.core.question import Question
from cftokens.core.settings import Settings
from cftokens.engine.arm import Arm, Request
from cftokens.engine.kept_cache import keeping_last_batch
from cftokens.engine.session import Session, Setup
from cftokens.openai_api.refusals import Refusal
from cftokens.openai_api.tool_grammar import tool_grammar
from cftokens.openai_api.tool_prompts import with_tools_in_words
from cftokens.vocabulary.chat_template import encode_prompt

_ARMS_KEPT = 32


class ServedModel:
    """Making one loads any draft. Once an engine runs, only the engine's thread may use it."""

    def __init__(self, session: Session, model: Model, setup: Setup, rivals: int) -> None:
        """`setup` holds the settings for whatever a question leaves open."""
        self.model = model
        self._session = session
        self._setup = setup
        self._rivals = rivals
        self._longest_token = max(map(len, model.table.pieces.values()))
        # Rows share a batch if they have the very same model object, and race together if they have the same arm.
        self._keeping_cache = functools.cache(keeping_last_batch)
        self._arm = functools.lru_cache(_ARMS_KEPT)(self._new_arm)
        self._arm(setup.settings)

    def request(self, question: Question, seed: int) -> Request:
        table = self.model.table
        arm = self._arm(self._settings(question))
        prompt = with_tools_in_words(self._with_effort(question), table)
        self._check_length(prompt)
        try:
            request = arm.request(prompt, seed)
        except InputError as error:
            if self.model.room(encode_prompt(table, prompt)) < 1:
                raise _too_long(str(error)) from None
            raise
        request.row()  # a grammar that this model cannot follow is refused now, and not in the middle of a stream
        return request

    def _settings(self, question: Question) -> Settings:
        settings = self._setup.settings.changed(question.options)
        if question.must_call_tool:  # a stop string would leave half a call
            settings = replace(settings, stop=())
        return settings.changed({"grammar": tool_grammar(question, settings, self.model.table)})

    def _new_arm(self, settings: Settings) -> Arm:
        arm = self._session.arm(self.model, replace(self._setup, settings=settings), self._rivals)
        arm.model = self._keeping_cache(arm.model)
        return arm

    def _with_effort(self, question: Question) -> Prompt:
        """`reasoning_effort` is a variable of some chat templates. Others can only turn their thinking off."""
        effort = question.reasoning_effort
        template = str(self.model.table.tokenizer.chat_template or "")
        if effort is None:
            return question.prompt
        if "reasoning_effort" in template:
            return question.prompt.changed(chat_options={"reasoning_effort": effort})
        if effort != "none":
            message = f"The chat template of {self.model.info.label} has no `reasoning_effort`. Leave it out."
            raise Refusal(400, message, "reasoning_effort", "unsupported_parameter")
        if "enable_thinking" in template:
            return question.prompt.changed(chat_options={"enable_thinking": False})
        return question.prompt

    def _check_length(self, prompt: Prompt) -> None:
        """Tokenizing megabytes would hold up every other client, so a hopeless prompt is refused by its size."""
        if len(prompt.text) > self.model.context * self._longest_token:
            message = (
                f"The prompt has {len(prompt.text):,} characters, and {self.model.info.label} holds"
                f" {self.model.context:,} tokens. Shorten the prompt."
            )
            raise _too_long(message)


def _too_long(message: str) -> Refusal:
    """Agent frameworks know this code, and shorten their history when they get it."""
    return Refusal(400, message, "messages", "context_length_exceeded")
