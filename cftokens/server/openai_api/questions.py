"""What a client's question means for one model: the prompt that it is shown, and how it samples."""

from dataclasses import replace

from cftokens.options.settings import Settings
from cftokens.records.question import Question
from cftokens.server.openai_api.refusals import Refusal
from cftokens.server.openai_api.tool_grammar import tool_grammar
from cftokens.server.openai_api.tool_prompts import with_tools_in_words
from cftokens.text.prompt import Prompt
from cftokens.text.schemas import schema_text
from cftokens.text.table import TokenTable


def settings_for(question: Question, defaults: Settings, table: TokenTable) -> Settings:
    settings = defaults.changed(question.options)
    if question.must_call_tool:  # a stop string would leave half a call
        settings = replace(settings, stop=())
    return settings.changed({"grammar": tool_grammar(question, settings, table)})


def prompt_for(question: Question, table: TokenTable, label: str) -> Prompt:
    """`label` is the model's."""
    schema = question.options.get("schema")
    return with_tools_in_words(_with_effort(question, table, label), table, schema_text(schema) if schema else None)


def _with_effort(question: Question, table: TokenTable, label: str) -> Prompt:
    """`reasoning_effort` is a variable of some chat templates. Others can only turn their thinking off."""
    effort = question.reasoning_effort
    template = str(table.tokenizer.chat_template or "")
    if effort is None:
        return question.prompt
    if "reasoning_effort" in template:
        return question.prompt.changed(chat_options={"reasoning_effort": effort})
    if effort != "none":
        message = f"The chat template of {label} has no `reasoning_effort`. Leave it out."
        raise Refusal(400, message, "reasoning_effort", "unsupported_parameter")
    if "enable_thinking" in template:
        return question.prompt.changed(chat_options={"enable_thinking": False})
    return question.prompt
