"""A model behind the routes. It turns a client's question into a request for the engine."""

import functools
from dataclasses import replace

from cftokens.backends.protocol import Model
from cftokens.base.errors import InputError
from cftokens.engine.arm import Arm, Request
from cftokens.engine.kept_cache import keeping_last_batch
from cftokens.engine.session import Session, Setup
from cftokens.options.settings import Settings
from cftokens.records.question import Question
from cftokens.server.api.questions import parameters_for, prompt_for, settings_for
from cftokens.server.api.refusals import Refusal
from cftokens.text.chat_template import encode_prompt
from cftokens.text.prompt import Prompt

_ARMS_KEPT = 32
_CHARACTERS_AT_ONCE = 16_384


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
        settings = self._arm(setup.settings).settings
        self.coupling = settings.coupling if settings.follows_noise else None

    def request(self, question: Question, seed: int) -> Request:
        table = self.model.table
        if table.is_hidden:
            request = self._arm(self._setup.settings.changed(question.options)).request(question.prompt, seed)
            return replace(request, parameters=parameters_for(question))
        arm = self._arm(settings_for(question, self._setup.settings, table))
        prompt = prompt_for(question, table)
        self._check_length(prompt)
        try:
            request = arm.request(prompt, seed)
        except InputError as error:
            if self.model.room(encode_prompt(table, prompt)) < 1:
                raise _too_long(error.message) from None
            raise
        request.row()  # a grammar that this model cannot follow is refused now, and not in the middle of a stream
        return request

    def _new_arm(self, settings: Settings) -> Arm:
        arm = self._session.arm(self.model, replace(self._setup, settings=settings), self._rivals)
        arm.model = self._keeping_cache(arm.model)
        return arm

    def _check_length(self, prompt: Prompt) -> None:
        """Tokenizing megabytes would hold up every other client. So a long prompt is counted only until it is full."""
        calls = [message.tool_calls for message in prompt.messages]
        text, context = prompt.text + (repr([prompt.tools, calls]) if prompt.tools else ""), self.model.context
        if len(text) > context * self._longest_token or (len(text) > context and self._overflows(text)):
            message = (
                f"The prompt has {len(text):,} characters, and {self.model.info.label} holds"
                f" {self.model.context:,} tokens. Shorten the prompt."
            )
            raise _too_long(message)

    def _overflows(self, text: str) -> bool:
        """It errs on the low side, since pieces are split otherwise than the whole, and templates leave things out."""
        tokens = 0
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            tokens += len(self.model.table.tokenizer.encode(text[start : start + _CHARACTERS_AT_ONCE], verbose=False))
            if tokens > 1.25 * self.model.context:
                return True
        return False


def _too_long(message: str) -> Refusal:
    """Agent frameworks know this code, and shorten their history when they get it."""
    return Refusal(400, message, "messages", "context_length_exceeded")
