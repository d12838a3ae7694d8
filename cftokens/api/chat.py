"""A conversation of several turns."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from cftokens.api.keywords import ChatKeywords, RawKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base.errors import InputError, warn
from cftokens.engine.batcher import Listener
from cftokens.engine.change import Change
from cftokens.engine.conversation import next_prompt, turn_seed
from cftokens.engine.generation import generate_one
from cftokens.engine.kept_cache import keeping_last_batch
from cftokens.engine.session import Setup, session
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.records.trace import Trace
from cftokens.text.prompt import Prompt, PromptLike, messages_of

#: A user's text, or messages such as a tool's results.
Turn = PromptLike | Mapping[str, Any]


class Chat:
    """Each turn has noise of its own, which comes from the seed and the turn's number. `options` are `generate`'s."""

    def __init__(
        self, model: ModelLike = DEFAULT_MODEL, tokenizer: Any = None, **options: Unpack[ChatKeywords]
    ) -> None:
        given = OptionSet.parse(options, Settings, ChatOptions)
        self._begin(paired(model, tokenizer), session.setup(given), given.chat.prompt(""))

    def _begin(self, model: ModelLike, setup: Setup, opening: Prompt) -> None:
        self._model = session.pool.get(model, setup.load)
        self._setup = setup
        self._arm = session.arm(self._model, setup)
        self._arm.model = keeping_last_batch(self._arm.model)
        self._opening = opening
        self._sent: list[PromptLike] = []
        #: One for each turn.
        self.traces: list[Trace] = []

    def send(self, message: Turn, on_text: Callable[[str], object] | None = None) -> Trace:
        """The model's next turn. After Ctrl-C, the conversation is as it was."""
        sent = _copied(message)
        prompt = next_prompt(self.traces[-1], sent, self._model.table) if self.traces else self._opening.changed(sent)
        request = self._arm.request(prompt, turn_seed(self._arm.settings.seed, len(self.traces)))
        self.traces.append(generate_one(request, Listener(on_text)))
        if not self._sent and prompt.system is not None:  # it belongs to the whole conversation, however it came
            self._opening = self._opening.changed(system=prompt.system)
            sent = [message.for_template() for message in prompt.messages[1:]]
        self._sent.append(sent)
        return self.traces[-1]

    def counterfactual(
        self,
        model: ModelLike = None,
        *,
        system: str | None = None,
        turn: int | None = None,
        message: Turn | None = None,
        **options: Unpack[RawKeywords],
    ) -> "Chat":
        """The conversation under the same noise, with things changed. `message` replaces `turn`, counted from 0."""
        sent: list[Turn] = list(self._sent)
        if (turn is None) != (message is None):
            raise InputError("`turn` and `message` go together: which message to replace, and with what. Give both.")
        if turn is not None and message is not None:
            if not (isinstance(turn, int) and -len(sent) <= turn < len(sent)):
                raise InputError(f"There is no turn {turn!r}. The conversation has {len(sent)}, counted from 0.")
            sent[turn] = message
        change = Change(model, None, OptionSet.parse({**options, "system": system}, Settings, ChatOptions))
        other = self._begun_with(change)
        if model is None and not change.options.names and turn is not None and not self._model.info.in_memory:
            other.traces, other._sent = self.traces[:turn], self._sent[:turn]
        for number in range(len(other.traces), len(sent)):
            again = _copied(sent[number])
            if number and _has_results(again):
                factual, counterfactual = self.traces[number - 1], other.traces[-1]
                if _functions(factual) != _functions(counterfactual):
                    warn(
                        f"The counterfactual ends after turn {number - 1}: it made other tool calls there, and your"
                        " results are not theirs. To go on, run its calls and send it their results."
                    )
                    break
                again = _answering(again, factual, counterfactual)
            other.send(again)
        return other

    def _begun_with(self, change: Change) -> "Chat":
        """A conversation without turns, which is like this one but for the change."""
        options = change.options
        load = replace(self._setup.load, quantize=None, dtype=None)
        load = replace(load, **options.given(options.load))
        setup = session.setup(replace(options, load=load), base=self._setup.settings)
        setup = replace(setup, draft=setup.draft or self._setup.draft)
        own = self._model if load.quantize is None and load.dtype is None else self._model.info
        other = copy.copy(self)
        other._begin(own if change.model is None else change.model, setup, options.chat.applied_to(self._opening))
        return other


def _copied(turn: Turn) -> PromptLike:
    """A text, or messages that the caller can no longer change."""
    if turn is None:
        raise InputError("There is no message. Give a text.")
    if isinstance(turn, str):
        return turn
    return [message.for_template() for message in messages_of(turn if isinstance(turn, Sequence) else [turn])]


def _has_results(turn: PromptLike) -> bool:
    return not isinstance(turn, str) and any(message["role"] == "tool" for message in turn)


def _functions(trace: Trace) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in trace.tool_calls]


def _answering(turn: PromptLike, factual: Trace, counterfactual: Trace) -> PromptLike:
    """Tools are not run again. Their recorded results go to the counterfactual's calls, which may have other ids."""
    assert not isinstance(turn, str)
    new_ids = {old["id"]: new["id"] for old, new in zip(factual.tool_calls, counterfactual.tool_calls, strict=True)}
    messages = [dict(message) for message in turn]
    for message in messages:
        if str(message.get("tool_call_id")) in new_ids:
            message["tool_call_id"] = new_ids[message["tool_call_id"]]
    return messages
