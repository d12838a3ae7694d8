"""What a run is to hold: its rows, their seeds, and whose share each one is."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from cftokens.core.errors import InputError
from cftokens.core.options import flag
from cftokens.core.prompt import ChatOptions, Prompt, tools_of
from cftokens.core.serialization import from_data, to_data
from cftokens.core.settings import Settings
from cftokens.datasets.items import filled_prefill
from cftokens.datasets.prompts import Prompts

BATCH_SIZE = 32
_PRUNE = " (--prune sets such rows aside, and keeps the others)"
_MOST_ROWS = 10**8


def sample_seed(base: int, prompt_id: str | int, sample: int) -> int:
    """53 bits, so that every JSON reader keeps the seed whole. Stored runs rely on it never changing."""
    digest = hashlib.blake2b(f"{base}/{sample}/{prompt_id}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11


def check_count(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{flag(name)} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, text: str | None) -> "Shard":
        """This process's share, from `--shard I/N` and from a launcher's environment."""
        found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "0/1" if text is None else str(text))
        index, count = map(int, found.groups()) if found else (0, 0)
        if not count or index > count:
            raise InputError(f"--shard must be I/N, with I from 0 to N - 1 or from 1 to N, not {text!r}.")
        rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return cls(index % count + count * rank, count * workers)


class Plan:
    """Row `sample` of prompt number `n` has the slot `n * samples + sample`."""

    def __init__(self, items: Prompts, samples: int, settings: Settings, options: Mapping[str, Any]) -> None:
        """`options` are those of the chat and of the file. Prompts past the limit are known, but not wanted now."""
        self.items, self.notes = items[: options.get("limit")], items.notes
        self.samples, self.settings = check_count(samples, "samples"), settings
        self.rows = len(self.items) * self.samples
        if self.rows > _MOST_ROWS:
            raise InputError(f"That makes {self.rows:,} rows, and a run holds {_MOST_ROWS:,}. Lower --samples.")
        self._all, self._chat = items, ChatOptions.among(options)
        if "tools" in self._chat:
            self._chat["tools"] = tools_of(self._chat["tools"])
        self._numbers = {str(item.id): number for number, item in enumerate(items)}
        self._prompts: dict[int, Prompt] = {}
        #: The day of the first row, which a run that goes on tomorrow keeps.
        self.date: str | None = None
        self._today = self._prompt(0).date

    def _prompt(self, number: int) -> Prompt:
        if number not in self._prompts:
            item, prefill = self._all[number], self._chat.get("prefill")
            chat = item.chat | self._chat | {"prefill": prefill and filled_prefill(prefill, item)}
            self._prompts[number] = Prompt.of(item.messages, **chat)
        return self._prompts[number]

    def prompt(self, number: int) -> Prompt:
        return replace(self._prompt(number), date=self.date or self._today)

    def seed(self, number: int, sample: int) -> int:
        return sample_seed(self.settings.seed, self._all[number].id, sample)

    def slots(self, number: int, shard: Shard) -> list[int]:
        """A prompt's samples stay together, to share its prefill, unless there are too few prompts."""
        slots = range(number * self.samples, (number + 1) * self.samples)
        whole = len(self.items) >= shard.count
        return [slot for slot in slots if (number if whole else slot) % shard.count == shard.index]

    def number(self, id: str | int | None) -> int:
        return self._numbers[str(id)]

    def slot(self, id: str | int | None, sample: int) -> int:
        return self.number(id) * self.samples + sample

    def settings_difference(self, stored: Settings) -> str | None:
        for name in sorted(vars(self.settings), key=lambda name: name not in ("decoder", "alpha")):
            if name != "seed" and (old := getattr(stored, name)) != (new := getattr(self.settings, name)):
                return f"it was made with {flag(name)} {old}, not {new}"
        return None

    def is_stale(self, row: Any) -> bool:
        """Whether a stored row's prompt has changed or gone."""
        return isinstance(row, dict) and "sample" in row and (self.row_difference(row) or "").endswith(_PRUNE)

    def row_difference(self, row: dict[str, Any]) -> str | None:
        """How the prompt or the seed in a stored row's JSON differs from the one planned."""
        if (number := self._numbers.get(str(row.get("id")))) is None:
            return f"it has a prompt with the id {row.get('id')!r}, which the prompts now lack{_PRUNE}"
        rows: list[Any] = [*row.get("earlier", []), row]
        first, later = rows[0], rows[1:]
        then, now = first["prompt"], self._prompt(number)
        for name in ("raw", "prefill", "tools", "chat_options"):
            if (then.get(name) or None) != (getattr(now, name) or None):
                return f"it was made with another {flag(name)}"
        turns = tuple(turn["prompt"]["messages"][-1]["content"] for turn in later)
        if then["messages"] != to_data(now.messages) or turns != self._all[number].later:
            if from_data(Prompt, then).system != now.system:
                return "it was made with another system prompt (--system)"
            return f"the prompt with the id {row['id']!r} has changed{_PRUNE}"
        return "it was made with another --seed" if first["seed"] != self.seed(number, row["sample"]) else None
