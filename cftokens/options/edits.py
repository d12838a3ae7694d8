"""The edit that a counterfactual makes to a text."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from cftokens.base.errors import InputError
from cftokens.base.option import Options, check_text, option


@dataclass(frozen=True)
class EditOptions(Options):
    replace: tuple[str, str] | None = option(
        None, tuple[str, str], "OLD NEW: replace the first OLD in the text, and go on from there."
    )
    whole_word: bool = option(False, bool, "OLD must not be part of a longer word.")
    regex: bool = option(False, bool, r"OLD is a regular expression, and NEW may use \1.")
    replace_token: Any = option(None, str, "STEP:ID, or random: another likely token at a random step.")
    hold_until: str | None = option(None, str, "After the edit, keep the original text up to and including this.")
    replace_at: int | None = option(None, int, "The character at which OLD stands.", "Python")

    def __post_init__(self) -> None:
        if self.replace is not None:
            self._check_replace()
        elif self.whole_word or self.regex:
            raise InputError("--whole-word and --regex describe the OLD of --replace. Give that too.")
        elif self.replace_at is not None:
            raise InputError("`replace_at` says where to replace. Give `replace` too.")
        if self.hold_until is not None and not check_text(self.hold_until, "--hold-until"):
            raise _empty("--hold-until")
        if self.replace_token not in (None, "random"):
            object.__setattr__(self, "replace_token", _step_and_id(self.replace_token))

    @property
    def changes_text(self) -> bool:
        return self.replace is not None or self.replace_token is not None

    @property
    def pattern(self) -> re.Pattern[str]:
        assert self.replace
        pattern = re.compile(self.replace[0] if self.regex else re.escape(self.replace[0]))
        inner = re.sub(r"^\(\?[a-zA-Z]+\)", "", pattern.pattern)  # flags have to stay in front
        return re.compile(rf"(?<!\w)(?:{inner})(?!\w)", pattern.flags) if self.whole_word else pattern

    def _check_replace(self) -> None:
        if not isinstance(self.replace, tuple | list) or len(self.replace) != 2:
            raise InputError('--replace takes the old text and the new, as in ("Lyra", "Maeve").')
        old, new = check_text(self.replace[0], "--replace's OLD"), check_text(self.replace[1], "--replace's NEW")
        if self.replace_token is not None:
            raise InputError("--replace and --replace-token both make the edit. Use one of them.")
        if self.replace_at is None and not old:
            raise _empty("--replace")
        if self.replace_at is not None and (not isinstance(self.replace_at, int) or self.regex or self.whole_word):
            raise InputError("`replace_at` is the number of the character at which a plain OLD stands. Check it.")
        try:
            self.pattern.sub(new if self.regex else "", "")
        except (re.error, IndexError, OverflowError) as error:
            raise InputError(f"--replace is no regular expression and its replacement ({error}). Mend it.") from None


def _empty(flag: str) -> InputError:
    return InputError(f"The text to find for {flag} is empty. Give some words of the generated text.")


def _step_and_id(given: Any) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9}):(\d{1,9})", given) if isinstance(given, str) else None
    pair: Any = tuple(map(int, found.groups())) if found else given
    if not (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(isinstance(x, Integral) for x in pair)
        and min(pair) >= 0
    ):
        raise InputError(f"--replace-token takes STEP:ID, as in 3:1024, or random, not {given!r}.")
    return int(pair[0]), int(pair[1])
