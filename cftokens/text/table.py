"""One model's tokens: the bytes and the entry behind each id."""

import codecs
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from cftokens.base.errors import InputError
from cftokens.text import entries
from cftokens.text.pieces import Speller


class TokenTable:
    #: Whether it only stands in for the tokens of a server that keeps them to itself.
    is_hidden = False

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: int | Iterable[int] | None = None,
        ends_prompts: bool = False,
        speller: Any = None,
    ) -> None:
        """`tokenizer` is one of transformers, or is like one. `speller` is for one whose decoder cannot be read."""
        speller = speller or Speller.of(tokenizer)
        self.tokenizer = tokenizer
        #: Whether a prompt ends in end-of-text, as an encoder's does.
        self.ends_prompts = ends_prompts
        self.strips_space = speller.strips_space
        #: The tokenizer's own spelling of each id, in id order. Ids may have gaps.
        self.spellings: dict[int, str] = dict(sorted((i, token) for token, i in tokenizer.get_vocab().items()))
        stops = [stop_ids] if isinstance(stop_ids, int) else stop_ids or []
        self.stop_ids = frozenset([*stops, tokenizer.eos_token_id]).intersection(self.spellings)
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}

        self.entries: dict[int, bytes] = {}
        #: What each id adds to the text: nothing, for a stop or control token.
        self.pieces: dict[int, bytes] = dict.fromkeys(self.spellings, b"")
        for i, token in self.spellings.items():
            if i in self.stop_ids:
                self.entries[i] = entries.END
            elif i in special:
                self.entries[i] = entries.control(token)
            else:
                self.pieces[i] = speller.added_piece(token) if i in added else speller.piece(token)
                self.entries[i] = entries.text(self.pieces[i])
        self.controls = [self.spellings[i] for i in sorted(special | self.stop_ids) if i in self.spellings]
        blank = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, *self.stop_ids}
        #: The control tokens that say something in an output, such as <tool_call>.
        self.markers = {i: self.spellings[i] for i in sorted(special - blank) if i in self.spellings}

    @cached_property
    def ids_of(self) -> dict[bytes, list[int]]:
        """The ids that share each entry, in order."""
        groups = defaultdict(list)
        for i, entry in self.entries.items():
            groups[entry].append(i)
        return dict(groups)

    @cached_property
    def keys(self) -> dict[int, int]:
        return {i: entries.key(entry) for i, entry in self.entries.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for models that share a tokenizer, though they may stop at different ids."""
        listing = b"".join(b"%d %d %b" % (i, len(piece), piece) for i, piece in self.pieces.items())
        return hashlib.blake2b(listing, digest_size=8).hexdigest()

    def label(self, token: int) -> str:
        """A token on its own, for people to read."""
        return self.pieces[token].decode(errors="backslashreplace") or self.spellings[token]

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.pieces.get(token, b"") for token in tokens)

    def shown(self, tokens: Iterable[int]) -> str:
        """A text with its control tokens spelled out."""
        known = (i for i in tokens if i in self.pieces)
        return b"".join(self.pieces[i] or self.spellings[i].encode() for i in known).decode(errors="replace")

    def encode(self, text: str, controls: bool = False) -> list[int]:
        """The tokenizer's own tokens for a text. A control token's spelling stays text, unless `controls`."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not controls, verbose=False)

    def spell(self, data: bytes, *, lossy: bool = False) -> list[int]:
        """Ordinary tokens that make exactly `data` in the middle of a text.

        They are the tokenizer's own choice where it has one. `lossy` skips bytes that have no token.
        """
        for tokens in self._encodings(data):
            if self.join(tokens) == data and all(self.pieces.get(token) for token in tokens):
                return tokens
        tokens, at = [], 0
        while at < len(data):  # the longest match first
            matches = (entries.text(data[at:end]) for end in range(min(len(data), at + 64), at, -1))
            if entry := next((match for match in matches if match in self.ids_of), None):
                tokens.append(self.ids_of[entry][-1])  # byte-fallback twins come first
            elif not lossy:
                lacking = data[at:].decode(errors="replace")[0]
                raise InputError(f"The model's tokenizer cannot write {lacking!r}. Leave it out of the text.")
            at += len(entry) - 1 if entry else 1
        return tokens

    def _encodings(self, data: bytes) -> Iterator[list[int]]:
        text = data.decode(errors="replace")
        yield self.encode(text)
        # SentencePiece begins every text with a space of its own. Let it be ours, or get past it.
        yield self.encode(text.removeprefix(" "))
        yield self.encode("\n" + text)[len(self.encode("\n")) :]


class TextStream:
    """Turns bytes into text as they come, holding back a character until it is complete."""

    def __init__(self, strip_space: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = strip_space

    @property
    def inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def feed(self, piece: bytes, final: bool = False) -> str:
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece, final)
