"""From one record to one item: which part is the prompt, which the id and which the answer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from cftokens.base.errors import InputError
from cftokens.datasets import conversations, layouts
from cftokens.datasets.choices import Choices, find_choices
from cftokens.datasets.conversations import Messages
from cftokens.datasets.items import Item
from cftokens.datasets.reading import Reading
from cftokens.datasets.records import Record, as_text, column_key, is_blank, literal, parsed, quoted
from cftokens.datasets.unused import UnusedColumns, Usual
from cftokens.options.prompt_file import PLACEHOLDER, FileOptions
from cftokens.text.prompt import messages_of, tools_of

# Longer numbers stay text: spreadsheets and JavaScript would round them.
_INTEGER_ID = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[[\s\[]*\{\s*["'](?:role|content)["']""")
_TEMPLATE_FLAG = "--template, and write {{ and }} for plain braces"


class RecordReader:
    """Reads one record. Its options are only found here, since their layout depends on the whole file's answers."""

    def __init__(self, record: Record, given: FileOptions, reading: Reading) -> None:
        self._record = record
        self._given = given
        self._reading = reading
        self._fields = dict(record.value) if isinstance(record.value, Mapping) else {"prompt": record.value}
        self._row = replace(record, value=self._fields)
        self._is_request = layouts.is_request(self._row)
        self._is_padded = record.is_padded
        #: The keys of the columns that have been put to use.
        self._placeholders = [column_key(name) for name in given.placeholders]
        self._used = set(self._placeholders)
        #: A template that would give the same prompt, if there is one.
        self._template = given.template
        #: The column that holds the prompt, unless a template builds it.
        self._column = ""
        #: The record's options, and whether they are to be listed under its prompt.
        self.choices: Choices | None = None
        self.adds_choices = False

    def item(self, default_id: int, unused: UnusedColumns) -> Item:
        value = self._record.value
        if isinstance(value, Item):
            return replace(value, id=self._checked_id(value.id, default_id), prompt=self._checked_prompt(value.prompt))

        self._row = layouts.flattened(self._row, self._reading)
        if self._row.first_filled("tools") and conversations.has_null_parameter(self._row.cell("tools")):
            self._is_padded = True
        prompt, *later = (self._checked_prompt(turn) for turn in self._turns())
        answer = self._answer()
        if self._has_reference_reply(prompt, later):
            assert isinstance(prompt, list)
            reply = conversations.reply_text(prompt.pop())
            if answer is None:
                self._reading.note(conversations.LAST_REPLY_NOTE)
                answer = reply
            else:
                self._reading.note("a conversation's last reply is left out")
        prompt = self._after_passages(prompt)
        self._place_choices(prompt)
        identity = self._checked_id(self._id(is_reshaped=bool(later) or "body" in self._fields), default_id)
        item = Item(identity, prompt, answer, self._fields, tuple(map(str, later)), self._chat_options(prompt))

        options = self.choices.columns if self.choices and self.adds_choices else []
        template = self._template if isinstance(prompt, str) else None
        unused.add(self._row, self._used, item.prompt_text, Usual(self._column, template, options))
        return item

    def _use(self, column: str, required_by: str | None = None) -> Any:
        self._used.add(column_key(column))
        return self._row.cell(column, required_by)

    def _named(self, part: str, column: str | None) -> Any:
        """The cell that an option names, or else the one with the part's own name."""
        return self._use(column, f"--{part}-column") if column else self._use(part)

    def _id(self, is_reshaped: bool) -> Any:
        """Only reshaped records take their id from another column. Ids give seeds, so this cannot change."""
        identity = self._named("id", self._given.id_column)
        other = self._row.first_filled(*layouts.OTHER_IDS)
        if identity is None and is_reshaped and other:
            return self._use(other)
        return identity

    def _answer(self) -> Any:
        """This also finds the options: each helps to tell which columns hold the other."""
        row, given, reading = self._row, self._given, self._reading
        likely = given.answer_column or layouts.answer_column(row, Reading(), has_options=True)
        self.choices = find_choices(row, given.choices_column, reading, row.cell(likely) if likely else None)
        if given.answer_column:
            return self._named("answer", given.answer_column)
        column = layouts.answer_column(row, reading, has_options=self.choices is not None)
        return self._use(column) if column else None

    def _after_passages(self, prompt: str | Messages) -> str | Messages:
        """Whoever names the prompt's column, or gives a template, has said what the prompt is."""
        if self._given.template or self._given.prompt_column or not isinstance(prompt, str):
            return prompt
        passages = {}
        for column in layouts.passage_columns(self._row):
            cell = self._row.cell(column)
            texts = cell if isinstance(cell, list | tuple) else [cell]
            if column_key(column) not in self._used and texts and all(isinstance(text, str) for text in texts):
                self._use(column)
                if not all(text.strip() in prompt for text in texts):
                    passages[column] = self._checked_text("\n\n".join(texts))
        if passages:
            self._reading.note(f"the passage in {quoted(passages)} goes before the question")
            self._template = " ".join([*(f"{{{column}}}" for column in passages), self._template or ""])
        return "\n\n".join([*passages.values(), prompt])

    def _place_choices(self, prompt: str | Messages) -> None:
        choices, given = self.choices, self._given
        if choices is None:
            return
        is_text = isinstance(prompt, str)
        is_listed = choices.are_in(prompt if isinstance(prompt, str) else prompt[-1]["content"] or "")
        is_wanted = bool(given.choices_column) or not (given.template or given.prompt_column)
        self.adds_choices = is_text and is_wanted and not is_listed
        if self.adds_choices:
            self._reading.note(f"the options in {quoted(choices.columns)} are added, lettered")
        if self.adds_choices or is_listed:
            self._used.update(map(column_key, choices.columns))

    def _has_reference_reply(self, prompt: str | Messages, later: list[Any]) -> bool:
        """A file for fine-tuning ends each conversation with the right reply. A request would not."""
        if self._is_request or later or isinstance(prompt, str):
            return False
        return conversations.ends_in_reply(prompt)

    def _chat_options(self, prompt: str | Messages) -> dict[str, Any]:
        chat: dict[str, Any] = {}
        has_system = not isinstance(prompt, str) and prompt[0]["role"] == "system"
        system = self._row.first_filled("system", "system_prompt")
        if system and not has_system and system not in self._placeholders:
            self._reading.note(f"the system prompt is {system!r}, unless --system is given")
            chat["system"] = as_text(self._use(system))
        if self._row.first_filled("tools"):
            tools = parsed(self._unpadded(self._row.cell("tools")))
            if conversations.are_tools(tools):
                self._reading.note("the tools are passed to the chat template")
                self._used.add("tools")
                chat["tools"] = tools_of(tools)
        return chat

    def _unpadded(self, value: Any) -> Any:
        if not self._is_padded:
            return value
        bare = conversations.without_nulls(value)
        if bare != value:
            self._reading.note("the nulls with which Parquet pads tools and messages are dropped")
        return bare

    def _turns(self) -> list[Any]:
        """The prompt, and then the user's further turns."""
        given, reading = self._given, self._reading
        if given.template:
            return self._turns_from_template()
        column = given.prompt_column or layouts.prompt_column(self._row, reading)
        key = column_key(column)
        value = self._as_messages(column, self._use(column, "--prompt-column"))
        if key == "messages" and isinstance(value, str):
            value = parsed(value)
            if isinstance(value, str):
                raise self._row.error("the messages are not valid JSON. Write them as a JSON array.")

        self._column, self._template = column, f"{{{column}}}"
        if key == "instruction" and not given.prompt_column and isinstance(value, str):
            added = self._use("input")
            if added is not None:
                reading.note("its 'input' follows it")
                self._template += " {input}"
                return [f"{value}\n\n{as_text(added)}"]
        if conversations.is_nested(value):
            reading.note(f"{column!r} is a list of turns, which are played in order")
            return conversations.unnested(value, self._row)
        turns = parsed(value) if key == "turns" else value
        if (key == "turns" or given.prompt_column) and conversations.is_turns(turns):
            reading.note(f"each of the {column!r} is a message of its own")
            return list(turns)
        return [value]

    def _as_messages(self, column: str, value: Any) -> Any:
        """A table holds messages as text: JSON, or what pandas writes."""
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            listed = literal(parsed(value))
            if conversations.is_conversation(listed) or conversations.is_nested(listed):
                if column_key(column) != "messages":
                    self._reading.note(f"the text in {column!r} is a list of messages")
                return listed
        if conversations.is_conversation(value) or conversations.is_nested(value):
            return self._unpadded(value)
        return value

    def _turns_from_template(self) -> list[Any]:
        """Where a column holds a conversation, the template is filled in for each turn that the model is to answer."""
        row, reading, names = self._row, self._reading, self._placeholders
        if "turns" in names and conversations.is_turns(row.cell("turns")):
            reading.note("each of the 'turns' is a message of its own")
            return [self._filled({"turns": turn}) for turn in row.cell("turns")]
        for name in names:
            value = self._as_messages(name, row.cell(name))
            if conversations.is_conversation(value):
                value = [list(value)]
            if conversations.is_nested(value):
                reading.note(f"{name!r} is a conversation, and the template is applied to the user's turns in it")
                return self._filled_conversation(name, value)
        return [self._filled({})]

    def _filled_conversation(self, column: str, turns: list[Any]) -> list[Any]:
        first, *later = map(self._checked_prompt, conversations.unnested(turns, self._row))
        assert isinstance(first, list)
        asked = [message for message in first if message["role"] == "user"]
        if not asked:
            raise self._row.error(f"{column!r} has no message of the user to put in the template. Drop --template.")
        asked[-1]["content"] = self._filled({column: asked[-1]["content"]})
        return [first, *(self._filled({column: turn}) for turn in later)]

    def _filled(self, replaced: dict[str, Any]) -> str:
        """`replaced` stands in for some cells, by their columns' keys."""
        given, reading = self._given, self._reading

        def substitute(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            key = column_key(match[1])
            if key in replaced:
                return as_text(replaced[key])
            if given.choices_column and key == column_key(given.choices_column):
                choices = find_choices(self._row, given.choices_column, reading, None)
                assert choices  # a column that is named has to hold them
                return choices.lettered
            value = self._row.cell(match[1], _TEMPLATE_FLAG)
            if isinstance(value, list | dict):
                reading.note(f"{match[1]!r} is no text, and is written with its brackets, as Python prints it")
            return as_text(value)

        return PLACEHOLDER.sub(substitute, given.template or "")

    def _checked_id(self, value: Any, default: int) -> str | int:
        if is_blank(value):
            return default
        if isinstance(value, bool) or not isinstance(value, str | Integral | float):
            raise self._row.error("the id is neither text nor a number. Mend it, or choose another --id-column.")
        text = self._checked_text(as_text(value).strip())
        integer = _INTEGER_ID.fullmatch(text)
        return int(integer[1]) if integer else text

    def _checked_prompt(self, value: Any) -> str | Messages:
        if is_blank(value) or (isinstance(value, list) and not value):
            raise self._row.error("the prompt is empty. Fill it in, or remove the record.")
        if isinstance(value, str):
            return self._checked_text(value)
        if not conversations.is_conversation(value):
            remedy = 'Write "..." or [{"role": "user", "content": "..."}].'
            if conversations.is_turns(value):
                remedy += " If these are a user's turns, name the column with --prompt-column."
            raise self._row.error(f"the prompt is neither text nor messages. {remedy}")
        try:
            return [message.for_template() for message in messages_of(value)]
        except InputError as error:
            raise self._row.error(error.message) from None

    def _checked_text(self, text: str) -> str:
        half = re.search(r"[\ud800-\udfff]", text)
        if half:
            raise self._row.error(f"{half[0]!a} is only half of a character. Complete or remove it.")
        return text
