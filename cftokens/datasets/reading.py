"""One reading of a file of prompts: whose rules it follows, and what it has inferred so far."""

from dataclasses import dataclass, field

#: Today's rules. Raise it when a file that was already read comes to give other prompts, and keep the old rules
#: behind a test of `Reading.release`: a run that was begun under them goes on under them.
LATEST = 3


@dataclass
class Reading:
    #: The release whose rules it follows. Release 1 inferred nothing.
    release: int = LATEST
    #: What was inferred, each thing once.
    notes: list[str] = field(default_factory=list)
    #: What was inferred, and could well be wrong.
    doubts: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def doubt(self, text: str) -> None:
        if text not in self.doubts:
            self.doubts.append(text)
