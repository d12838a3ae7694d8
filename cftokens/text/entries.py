"""An entry is what a token is, whichever tokenizer spells it: a tag, then its content."""

import hashlib

#: End of text: every stop id of every model.
END = b"e"

# The byte-level alphabet of GPT-2: printable bytes stand for themselves, the others follow U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + n) for n, byte in enumerate(_OTHERS)}
BYTE_OF = {letter: byte for byte, letter in _LETTER_OF.items()}


def text(data: bytes) -> bytes:
    return b"t" + data


def control(name: str) -> bytes:
    return b"c" + name.encode()


def key(entry: bytes) -> int:
    """The entry's identity in the noise function, as a signed 64-bit number."""
    return int.from_bytes(hashlib.blake2b(entry, digest_size=8).digest(), "little", signed=True)


def spelling(entry: bytes) -> str:
    """The entry in vocabulary files. The alphabet has no space, so names never clash with text."""
    if entry == END:
        return "<end of text>"
    if entry.startswith(b"c"):
        return f"<control {entry[1:].decode()}>"
    return "".join(_LETTER_OF[byte] for byte in entry[1:])


def from_spelling(spelled: str) -> bytes:
    if spelled == spelling(END):
        return END
    if spelled.startswith("<control "):
        return control(spelled.removeprefix("<control ").removesuffix(">"))
    return text(bytes(BYTE_OF[letter] for letter in spelled))
