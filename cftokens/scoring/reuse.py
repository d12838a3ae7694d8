"""Which stored scores or verdicts a call may use, and how many it did use."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from cftokens.base.keys import key_of
from cftokens.scoring.function_identity import identity_of, version_of
from cftokens.scoring.ledger import Ledger

_ATTEMPT = "unfinished attempt"


@dataclass
class Reuse:
    #: The key of the function or the model that makes them.
    identity: str
    #: "scores" or "verdicts".
    noun: str
    #: Whether those of earlier calls count.
    is_allowed: bool = True
    #: Whether they hold only until this command has finished, and whether an unfinished one's count.
    is_temporary: bool = False
    resumes: bool = True
    #: The keys of those that this call made, and of those that it took from an earlier call.
    made: set[str] = field(default_factory=set)
    reused: set[str] = field(default_factory=set)

    @classmethod
    def of_function(cls, function: Any, role: str, noun: str, rescore: bool, resumes: bool = True) -> "Reuse":
        """A function may read anything, so its results outlast a command only if it has a version."""
        if version_of(function) is not None:
            return cls(identity_of(function), noun, not rescore)
        return cls(key_of(identity_of(function), role), noun, not rescore, is_temporary=True, resumes=resumes)

    def begin(self, ledger: Ledger) -> None:
        """Temporary results are kept under the name of an attempt, which lasts until a command has finished."""
        if not self.is_temporary:
            return
        attempt = uuid.uuid4().hex
        if self.resumes:
            attempt = ledger[_ATTEMPT] = ledger.get(_ATTEMPT) or attempt
        self.identity = key_of(self.identity, attempt)
        self.is_allowed &= self.resumes
        self.is_temporary = False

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


def end_attempt(ledger: Ledger) -> None:
    if ledger.get(_ATTEMPT):
        ledger[_ATTEMPT] = None
