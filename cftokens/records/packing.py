"""An episode's file, which stores each message once. Every call of a conversation holds all of its history.

`shared` lists the different messages and sets of tools, and a prompt names those by their numbers. A list of numbers,
or of token ids, is stored as pieces. A piece is a number, or [list, start, stop]: a stretch of an earlier such list.
"""

from collections.abc import Iterator
from typing import Any

import orjson
from rapidfuzz.distance import Levenshtein, Prefix

PACKED_FORMAT = 2

#: The most messages and tokens that the prompts of one episode may have together.
MOST_ITEMS = 200_000_000
_SHORTEST_STRETCH = 4
_LISTS_TRIED = 64

Json = dict[str, Any]


def packed(episode: Json) -> Json:
    """It changes `episode`, which is the result of `to_dict`."""
    numbers: dict[bytes, int] = {}
    messages, tokens = _Packer(), _Packer()

    def number_of(value: Any) -> int:
        return numbers.setdefault(orjson.dumps(value), len(numbers))

    for prompt in _prompts(episode):
        prompt["messages"] = messages.pieces(list(map(number_of, prompt["messages"])))
        if "tools" in prompt:
            prompt["tools"] = number_of(prompt["tools"])
    for call in episode["calls"]:
        call["prompt_token_ids"] = tokens.pieces(call["prompt_token_ids"])
    return episode | {"format": PACKED_FORMAT, "shared": list(map(orjson.loads, numbers))}


def unpacked(data: Any) -> Any:
    """As `to_dict` gives it. Other data is returned as it is, and damage raises a `ValueError`."""
    if not (isinstance(data, dict) and data.get("format") == PACKED_FORMAT and "calls" in data):
        return data
    episode = orjson.loads(orjson.dumps(data))
    messages, tokens = _Unpacker(), _Unpacker()
    try:
        shared = dict(enumerate(episode.pop("shared")))
        for prompt in _prompts(episode):
            prompt["messages"] = [shared[number] for number in messages.whole(prompt["messages"])]
            if "tools" in prompt:
                prompt["tools"] = shared[prompt["tools"]]
        for call in episode["calls"]:
            call["prompt_token_ids"] = tokens.whole(call["prompt_token_ids"])
    except (LookupError, TypeError) as error:
        raise ValueError(f"its shared messages cannot be found ({error})") from None
    return episode | {"format": 1}


def _prompts(episode: Json) -> Iterator[Json]:
    for request, call in zip(episode["requests"], episode["calls"], strict=True):
        yield request["question"]["prompt"]
        yield call["prompt"]


class _Packer:
    def __init__(self) -> None:
        self._lists: list[list[int]] = []

    def pieces(self, items: list[int]) -> list[Any]:
        """It takes from one earlier list: the latest of those that begin most like this one."""
        recent = range(len(self._lists))[-_LISTS_TRIED:]
        base = max(reversed(recent), key=lambda at: Prefix.similarity(self._lists[at], items), default=None)
        self._lists.append(items)
        if base is None:
            return items
        pieces: list[Any] = []
        for edit in Levenshtein.opcodes(self._lists[base], items):
            if edit.tag == "equal" and edit.dest_end - edit.dest_start >= _SHORTEST_STRETCH:
                pieces.append([base, edit.src_start, edit.src_end])
            else:
                pieces += items[edit.dest_start : edit.dest_end]
        return pieces


class _Unpacker:
    def __init__(self) -> None:
        self._lists: list[list[int]] = []
        self._size = 0

    def whole(self, pieces: list[Any]) -> list[int]:
        items: list[int] = []
        for piece in pieces:
            if isinstance(piece, list):
                base, start, stop = piece
                items += self._lists[base][start:stop]
            else:
                items.append(piece)
            if self._size + len(items) > MOST_ITEMS:
                raise ValueError(f"its prompts have over {MOST_ITEMS:,} tokens")
        self._size += len(items)
        self._lists.append(items)
        return items
