"""The joint vocabulary: one numbering for the tokens of many models, and its three files."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.text import entries
from cftokens.text.table import TokenTable

FORMAT = 1
MATCHES = ("bytes", "string")


@dataclass
class JointVocabulary:
    #: Whether tokens meet when they stand for the same bytes, or when they are spelled the same.
    match: str
    ids: dict[str, int] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, folder: files.PathLike) -> "JointVocabulary | None":
        path, info_path = Path(folder, "token2id.json"), Path(folder, "vocab_info.json")
        if not path.exists():
            return None
        ids, info = files.read_json(path), files.read_json(info_path) if info_path.exists() else {}
        numbers: list = list(ids.values()) if isinstance(ids, dict) else [None]
        if any(type(n) is not int for n in numbers) or sorted(numbers) != list(range(len(numbers))):
            raise InputError(f"{path} must map tokens to the ids 0, 1, 2 and so on. Restore it or build anew.")
        info = info if isinstance(info, dict) else {}
        # Files made elsewhere name no match, and go by spelling.
        match = info.get("match", "bytes" if entries.spelling(entries.END) in ids else "string")
        if info.get("format", FORMAT) != FORMAT or match not in MATCHES:
            raise InputError(f"{info_path} was written by a newer cftokens. Upgrade cftokens to open it.")
        lengths = info.get("vocab_length")
        ordered = dict(sorted(ids.items(), key=lambda item: item[1]))
        return cls(match, ordered, list(lengths) if isinstance(lengths, dict) else [])

    @property
    def fingerprint(self) -> str:
        return hashlib.blake2b(orjson.dumps(list(self.ids)), digest_size=8).hexdigest()

    def spellings(self, table: TokenTable) -> dict[int, str]:
        """How each of a model's ids is spelled here."""
        if self.match == "string":
            return table.spellings
        return {i: entries.spelling(entry) for i, entry in table.entries.items()}

    def add(self, table: TokenTable) -> set[int]:
        """Give each unseen token the next id, and return all the ids that the model has."""
        return {self.ids.setdefault(token, len(self.ids)) for token in self.spellings(table).values()}

    def save(self, folder: files.PathLike, info: dict[str, Any]) -> None:
        # The ids go first: they only grow, so they are right whichever write is the last.
        contents = {
            "token2id.json": self.ids,
            "id2token.json": {str(i): token for token, i in self.ids.items()},
            "vocab_info.json": info,
        }
        for name, content in contents.items():
            files.write_atomically(Path(folder, name), orjson.dumps(content, option=orjson.OPT_INDENT_2))
