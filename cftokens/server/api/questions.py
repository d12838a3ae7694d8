"""What a client's question means for one model: the prompt that it is shown, and how it samples."""

from dataclasses import replace

from cftokens.options.settings import Settings
from cftokens.records.question import Question
from cftokens.server.api.tool_grammar import tool_grammar
from cftokens.text import other_forms
from cftokens.text.chat_template import call_format
from cftokens.text.prompt import Prompt
from cftokens.text.schemas import schema_text
from cftokens.text.table import TokenTable

#: A model that does not know the format wants to answer in words. The grammar forbids that, so it calls a tool again.
_FORMAT = "When you need no tool, answer in JSON that fits this schema:\n{schema}"


def settings_for(question: Question, defaults: Settings, table: TokenTable) -> Settings:
    settings = defaults.changed(question.options)
    if question.must_call_tool:  # a stop string would leave half a call
        settings = replace(settings, stop=())
    return settings.changed({"grammar": tool_grammar(question, settings, table)})


def prompt_for(question: Question, table: TokenTable) -> Prompt:
    """If the template ignores tools, the system message lists them, and the user reports their results."""
    prompt, schema = _with_hints(question, table), question.options.get("schema")
    if prompt.tools and schema:
        prompt = other_forms.with_more_system(prompt, _FORMAT.format(schema=schema_text(schema)))
    if prompt.raw or call_format(table) is not None:
        return prompt
    prompt = other_forms.with_results_from_the_user(prompt, "JSON" if schema else "plain words")
    return other_forms.with_tools_in_words(prompt)


def parameters_for(question: Question) -> dict[str, object]:
    """For a model that is itself behind a server: what the question asks besides its prompt and settings."""
    parameters = {
        "tool_choice": "required" if question.must_call_tool else None,
        "parallel_tool_calls": False if question.prompt.tools and not question.may_call_several else None,
        "reasoning_effort": question.reasoning_effort,
        "verbosity": question.verbosity,
        "top_logprobs": None if question.prompt.raw else question.top_logprobs,
    }
    return {name: value for name, value in parameters.items() if value is not None}


def _with_hints(question: Question, table: TokenTable) -> Prompt:
    """They go to a template that has such variables. Some others can turn their thinking on or off."""
    hints: dict[str, object] = {"reasoning_effort": question.reasoning_effort, "verbosity": question.verbosity}
    template = str(table.tokenizer.chat_template or "")
    if question.reasoning_effort and "reasoning_effort" not in template:
        hints["enable_thinking"] = question.reasoning_effort not in ("none", "minimal")
    usable = {name: value for name, value in hints.items() if value is not None and name in template}
    if not usable:
        return question.prompt
    return question.prompt.changed(chat_options=usable | (question.prompt.chat_options or {}))
