"""All the options of one command. They are sorted and checked once, where the caller hands them over."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from cftokens.base.option import Options
from cftokens.options.chat import ChatOptions
from cftokens.options.edits import EditOptions
from cftokens.options.names import LoadOptions
from cftokens.options.program import CallOptions, ProgramOptions
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import SERVER_NOISE, Settings


@dataclass(frozen=True)
class OptionSet:
    load: LoadOptions
    chat: ChatOptions
    file: FileOptions
    edit: EditOptions
    program: ProgramOptions
    calls: CallOptions
    #: The settings that were given. They change others: the defaults, a factual's, or a program's own.
    sampling: dict[str, Any]
    #: The names of all options that were given, in their order.
    names: tuple[str, ...]

    @classmethod
    def parse(cls, keywords: Mapping[str, Any], *kinds: type[Options]) -> Self:
        """The keywords must be options of loading, or of these kinds. None stands for an option that is left out."""
        load = LoadOptions.of(keywords, *kinds)
        return cls(
            load=replace(load, server_samples=keywords.get("coupling") == SERVER_NOISE),
            chat=ChatOptions(**ChatOptions.among(keywords)),
            file=FileOptions(**FileOptions.among(keywords)),
            edit=EditOptions(**EditOptions.among(keywords)),
            program=ProgramOptions(**ProgramOptions.among(keywords)),
            calls=CallOptions(**CallOptions.among(keywords)),
            sampling=Settings.among(keywords),
            names=tuple(name for name, value in keywords.items() if value is not None),
        )

    def with_usual(self, **settings: Any) -> Self:
        """These settings apply where no others were given."""
        return replace(self, sampling=Settings.among(settings) | self.sampling)

    def given(self, part: Options) -> dict[str, Any]:
        """Those of one part's options that the caller gave."""
        return {name: getattr(part, name) for name in self.names if name in part.declared()}
