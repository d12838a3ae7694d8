"""One reading of a file of prompts: what it has inferred so far."""

from dataclasses import dataclass, field


@dataclass
class Reading:
    #: What was inferred, each thing once.
    notes: list[str] = field(default_factory=list)
    #: Why the right answers cannot be known. Whatever needs them refuses the file.
    doubts: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def doubt(self, text: str) -> None:
        if text not in self.doubts:
            self.doubts.append(text)
