"""Which bytes a tokenizer's spellings stand for, read off its decoder."""

import re
from dataclasses import dataclass
from typing import Any

import orjson

from cftokens.base.errors import InputError
from cftokens.text.entries import BYTE_OF

_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE = [{"type": "ByteFallback"}, {"type": "Metaspace", "replacement": "▁"}]


@dataclass(frozen=True)
class Speller:
    """A tokenizer's decoder, as a list of stages that act on one token at a time."""

    stages: list[dict[str, Any]]

    @classmethod
    def of(cls, tokenizer: Any) -> "Speller":
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            if backend.decoder is None:  # whole words, joined by spaces
                return cls([{"type": "WordPiece", "prefix": None}])
            return cls(_flatten(orjson.loads(backend.decoder.__getstate__())))
        if hasattr(tokenizer, "sp_model"):
            return cls(_SENTENCEPIECE)
        raise InputError(
            f"Cannot tell which bytes the tokens of a {type(tokenizer).__name__} stand for."
            " Use a tokenizer that has a tokenizer.json or a SentencePiece model."
        )

    @property
    def strips_space(self) -> bool:
        """Whether decoding drops the space that a text's first token begins with."""
        return any(
            stage["type"] == "WordPiece"
            or (stage["type"] == "Metaspace" and stage.get("prepend_scheme") != "never")
            or (stage["type"] == "Strip" and stage["start"] > 0)
            for stage in self.stages
        )

    def piece(self, token: str) -> bytes:
        for stage in self.stages:
            match stage:
                case {"type": "ByteLevel"} if all(letter in BYTE_OF for letter in token):
                    return bytes(BYTE_OF[letter] for letter in token)
                case {"type": "ByteFallback"} if found := _FALLBACK.fullmatch(token):
                    return bytes.fromhex(found[1])
                case {"type": "Metaspace", "replacement": space}:
                    token = token.replace(space, " ")
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    token = token.replace(old, new)
                case {"type": "Replace", "pattern": {"Regex": old}, "content": new}:
                    token = re.sub(old, new, token)
                case {"type": "BPEDecoder", "suffix": suffix}:
                    token = token.replace(suffix, " ")
                case {"type": "WordPiece", "prefix": prefix}:
                    token = token.removeprefix(prefix) if prefix and token.startswith(prefix) else " " + token
        return token.encode()

    def added_piece(self, token: str) -> bytes:
        """An added token is literal text: it never went through the byte alphabet."""
        return Speller([stage for stage in self.stages if stage["type"] != "ByteLevel"]).piece(token)


def _flatten(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        return [stage for part in decoder["decoders"] for stage in _flatten(part)]
    return [decoder]
