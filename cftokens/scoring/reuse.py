"""Which stored scores or verdicts a call may use, and how many it did use."""

from dataclasses import dataclass, field
from typing import Any

from cftokens.core.errors import Note, warn
from cftokens.scoring.function_identity import identity_of
from cftokens.scoring.ledger import Ledger


@dataclass
class Reuse:
    #: The key of the function or the model that makes them.
    identity: str
    #: "scores" or "verdicts".
    noun: str
    #: Whether those of earlier calls count.
    is_allowed: bool = True
    #: The keys of those that this call made, and of those that it took from an earlier call.
    made: set[str] = field(default_factory=set)
    reused: set[str] = field(default_factory=set)

    @classmethod
    def of_function(cls, function: Any, noun: str, rescore: bool) -> "Reuse":
        """When in doubt, score again."""
        identity = identity_of(function)
        if identity.unseen and not rescore:
            name = getattr(function, "__name__", type(function).__name__)
            warn(
                f"{name} reads {', '.join(identity.unseen[:3])}, which could change unnoticed, so every call makes its"
                f" {noun} again. To reuse them, set {name}.version = 1, and raise that number after each change.",
                Note,
            )
        return cls(identity.key, noun, is_allowed=not (rescore or identity.unseen))

    @property
    def count(self) -> str:
        """How many were reused, in words."""
        noun = self.noun.removesuffix("s") if len(self.reused) == 1 else self.noun
        return f"{len(self.reused):,} {noun}"

    def finds(self, key: str, ledger: Ledger) -> bool:
        """Whether the ledger has an answer under this key that this call may use."""
        if key in self.made:
            return True
        if self.is_allowed and key in ledger:
            self.reused.add(key)
            return True
        return False
