"""The plan of a run whose rows are a program's episodes, one for each prompt and sample."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path

import orjson

from cftokens.backends.pool import ModelLike
from cftokens.base import files
from cftokens.base.errors import InputError, Note, warn
from cftokens.base.keys import key_of
from cftokens.base.spelling import flag
from cftokens.datasets.prompts import Prompts
from cftokens.engine.arm import Arm
from cftokens.engine.session import Session
from cftokens.episodes.folder import WorkingFolder
from cftokens.episodes.notices import failure_message, no_call_message, unanswered_messages
from cftokens.episodes.overrides import overridden, overrides_of
from cftokens.episodes.program import describe
from cftokens.episodes.script import CallPlan, Script
from cftokens.options.option_set import OptionSet
from cftokens.options.program import refuse_without_episodes
from cftokens.options.settings import Settings
from cftokens.records.episode import Episode, Overrides
from cftokens.records.question import Question
from cftokens.records.record import Record, StoredEpisode
from cftokens.runs.plan import StaleRow
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.provenance import Difference


def plan_for(
    session: Session,
    model: ModelLike,
    items: Prompts,
    samples: int,
    options: OptionSet,
    folder: WorkingFolder,
    output: Path,
) -> PromptPlan:
    """With a program, the prompts go to that. Otherwise they go to the model. `output` is the run's file."""
    if options.program.program is not None:
        return ProgramPlan(session, model, items, samples, options, folder, output)
    refuse_without_episodes(options.names)
    return PromptPlan(session, model, items, samples, options)


class ProgramPlan(PromptPlan):
    """Its `settings` are those of a call in which the program chooses nothing."""

    def __init__(
        self,
        session: Session,
        model: ModelLike,
        items: Prompts,
        samples: int,
        options: OptionSet,
        folder: WorkingFolder,
        output: Path,
    ) -> None:
        self._overrides = overrides_of(options)
        super().__init__(session, model, items, samples, options)
        program = describe(options.program, folder, options.load)
        # Every row has the one hash of the folder. The list of its files stands once, beside the run.
        self.program = replace(program, info=replace(program.info, files=program.named))
        self._list_of_files = output.with_name(f".{output.name}.cftokens")
        self._stored_folders: set[str | None] = set()
        self._jobs = options.program.at_once
        #: By position: what went wrong in an episode.
        self._failures: dict[int, str] = {}
        self._has_warned = False
        self._has_told_of_copies = False
        for number in range(len(self.items)):
            self._check_is_one_text(number)

    def overrides(self, number: int, sample: int) -> Overrides:
        """A record's own system prompt acts as --system does."""
        system = self._overrides.system
        if system is None:
            system = self._undated_prompt(number).system
        return replace(self._overrides, seed=self.seed(number, sample), system=system)

    def asks_like(self, other: PromptPlan) -> bool:
        if not (isinstance(other, ProgramPlan) and self.program.info == other.program.info):
            return False
        return replace(self._overrides, seed=0) == replace(other._overrides, seed=0) and super().asks_like(other)

    def requests(self, positions: list[int], is_missing: Callable[[int], bool]) -> Iterator[tuple[int, Script]]:
        model = self.arm().model  # a bad draft is refused before a program starts
        files.write_atomically(self._list_of_files, orjson.dumps(self.program.others))

        def scripts() -> Iterator[tuple[int, Script]]:
            for position in filter(is_missing, positions):
                number, sample = divmod(position, self.samples)
                prompt = self.prompt(number)
                usual = CallPlan(model, self.overrides(number, sample))
                id = self.items[number].id
                yield position, Script(self.program, prompt.question, prompt.date, usual, id=id, sample=sample)

        return scripts()

    def make(self, requests: Iterator[Script], batch_size: int) -> Generator[tuple[int, Episode], None, None]:
        from cftokens.episodes.host import Host  # `describe` has looked for the server's packages
        from cftokens.episodes.responders import Responders

        with Host(Responders(self._session, self._setup.load, rivals=1), batch_size) as host:
            yield from host.run(requests, self._jobs, retries=True)

    def arm_with(self, settings: Settings) -> Arm:
        """The model, with the settings of some call."""
        model = self.provenance.checked(self._load_model())
        return self._session.arm(model, replace(self._setup, settings=settings), rivals=1)

    def check_prompts(self, shows_first: bool = False) -> None:
        """What the program will ask is not known yet. So this checks only that the model is there."""
        self.table()
        if shows_first:
            warn(f"Read {self.what_was_read}. The program gets the first as {self.prompt(0).question[:600]!r}", Note)

    def check_without_weights(self) -> None:
        """Under --in-place, a program changes the folder itself. So there only a gate goes by it."""
        if self.program.folder is not None:
            self._check_folders(self._stored_folders - {None})
        super().check_without_weights()

    def check_for_gate(self) -> None:
        super().check_for_gate()
        if None in self._stored_folders:
            raise Difference("its episodes do not say which files the program had")
        self._check_folders(self._stored_folders)

    def limit_is_set(self, question: Question) -> bool:
        """Whether the user or the program chose how long this call's reply may be."""
        return "max_new_tokens" in overridden(question, self._overrides).options

    def position_of(self, row: Record) -> int | None:
        episode = row.episode
        if episode is None:
            raise Difference("it was made without --program")
        self._check_program(episode)
        number = self._number_of(row)
        self._check_overrides(episode, number)
        if row.question != self._undated_prompt(number).question:
            raise StaleRow(f"the prompt with the id {row.id!r} has changed")
        self._check_limits(episode)
        if row.calls:
            first = row.calls[0]
            self.date = self.date or first.prompt.date
            if row.sample == 0:  # a changed chat template shows in any one call
                self.provenance.add_prompt(self._all_items[number].id, first.prompt, first.prompt_token_ids)
        if number >= len(self.items) or row.sample >= self.samples:
            return None
        for request, call in zip(episode.requests, row.calls, strict=True):
            limit = overridden(request.question, self._overrides).options.get("max_new_tokens")
            self._check_limit(call, replace(call.settings, max_new_tokens=limit))
        self._note_failure(self.position(number, row.sample), episode, row.failure)
        return self.position(number, row.sample)

    def to_store(self, position: int, episode: Episode, /) -> Episode:
        """The first episode that goes wrong is reported at once, since all the others may go the same way."""
        self._note_failure(position, episode, episode.failure)
        troubles = _troubles_of(episode)
        if troubles and not self._has_warned:
            self._has_warned = True
            warn(f"Prompt {episode.id!r}: {troubles[0]}")
        if episode.sample == 1 and not self._has_told_of_copies and self._chose_greedy(episode):
            self._has_told_of_copies = True
            warn(
                "The program asks for temperature 0, so its samples of a prompt are copies."
                " Give --samples 1, or override that with --temperature."
            )
        calls = tuple(replace(call, model=self.provenance.stamped(call.model)) for call in episode.calls)
        return replace(episode, model=self.provenance.stamped(episode.model), calls=calls)

    def warn_of_failures(self, name: str) -> None:
        if self._failures:
            warn(
                f"The program failed twice in {len(self._failures):,} of the episodes of {name}. Such an episode gets"
                " the lowest score, and a resume keeps it. To try again, choose another output."
                f" {self._failures[min(self._failures)]}"
            )

    def _chose_greedy(self, episode: Episode) -> bool:
        is_greedy = bool(episode.calls) and not any(call.settings.temperature for call in episode.calls)
        return is_greedy and "temperature" not in self._overrides.settings

    def _note_failure(self, position: int, episode: Episode | StoredEpisode, failure: str | None) -> None:
        if failure:
            message = failure_message(failure, episode.stderr)
            self._failures[position] = f"The first is of the prompt {episode.id!r}: {message}"

    def _check_is_one_text(self, number: int) -> None:
        prompt = self._undated_prompt(number)
        roles = [message.role for message in prompt.changed(system="").messages]
        if roles != ["user"] or prompt.tools or self.items[number].later:
            raise InputError(
                f"A program reads one text, and the prompt {self.items[number].id!r} has several messages, examples or"
                " tools. Make one text of it, with --template or --prompt-column."
            )

    def _check_program(self, row: StoredEpisode) -> None:
        info = self.program.info
        if row.program.command != info.command:
            raise Difference("it was made with another --program")
        for name in row.program.changed_files(info):
            raise Difference(f"{name}, which --program names, has changed")
        # A file that it has written since stays out.
        self.program = replace(self.program, info=replace(info, files=row.program.files))
        self._stored_folders.add(row.program.folder)

    def _check_folders(self, stored: set[str | None]) -> None:
        for folder_hash in stored - {self.program.info.folder}:
            name = "a file of the program's folder"
            with contextlib.suppress(InputError):
                then, now = files.read_json(self._list_of_files), self.program.others
                if key_of(then) == folder_hash:
                    name = min(name for name in then | now if then.get(name) != now.get(name))
            raise Difference(f"the program may depend on {name}, which has changed")

    def _check_overrides(self, row: StoredEpisode, number: int) -> None:
        then, now = row.overrides, self.overrides(number, row.sample)
        for name in {**then.settings, **now.settings}:
            if name != "max_new_tokens" and then.settings.get(name) != now.settings.get(name):
                raise Difference(f"it was made with another {flag(name)}")
        if then.system != now.system and self._records_have_system and self._overrides.system is None:
            raise StaleRow(f"the prompt with the id {row.id!r} has changed")
        for name in ("system", "chat_options", "seed"):
            if getattr(then, name) != getattr(now, name):
                raise Difference(f"it was made with another {flag(name)}")

    def _check_limits(self, row: StoredEpisode) -> None:
        """Other limits are no obstacle, unless they would have made the episode another."""
        was_stopped = row.finish_reason == "max_calls"
        if len(row.calls) > self.program.info.max_calls or (
            was_stopped and row.program.max_calls < self.program.info.max_calls
        ):
            raise StaleRow(f"an episode of the prompt {row.id!r} would end otherwise under this --max-calls")
        if row.finish_reason == "timeout" and row.program.timeout < self.program.info.timeout:
            raise StaleRow(f"an episode of the prompt {row.id!r} was stopped by a shorter --program-timeout")


def _troubles_of(episode: Episode) -> list[str]:
    if not episode.calls:
        return [no_call_message(episode)]
    if episode.failure:
        return [failure_message(episode.failure, episode.stderr)]
    return unanswered_messages(episode)
