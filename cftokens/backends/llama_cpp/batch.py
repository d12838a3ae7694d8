"""Rows on llama.cpp, whose quantized logits depend on how many tokens a pass has.

So a row's passes depend on the row alone. Its head, which is the prompt less its last token, is read in fixed chunks.
Its tail is read a token a pass, also when it is forced, and shares a pass only with as many rows as keep its bits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import torch

from cftokens.backends.llama_cpp.library import CHUNK, Context, Failure
from cftokens.backends.protocol import Text, Texts, Tokens, common_length
from cftokens.base.errors import Error, OutOfMemory

PAGE = 8  # sequences in a context, when there are several rows
_ROWS_READ = 32


@dataclass(eq=False)
class _Page:
    """llama.cpp cannot add a sequence to a context. So rows lie in several, each as long as its longest row needs."""

    size: int
    context: Context | None = None
    slots: list["_SequenceSlot"] = field(default_factory=list)


@dataclass(eq=False)
class _SequenceSlot:
    page: _Page
    sequence: int
    head: Tokens | None = None
    tail: Tokens = field(default_factory=list)

    @property
    def context(self) -> Context:
        assert self.page.context
        return self.page.context


class SequenceBatch:
    """`new_context` takes a number of sequences and their length. `together` gives the most rows in a pass."""

    def __init__(
        self, new_context: Callable[[int, int], Context], together: Callable[[], int], unused_ids: torch.Tensor
    ) -> None:
        self._new_context, self._together, self._unused_ids = new_context, together, unused_ids
        self._pages: list[_Page] = []
        self._slots: dict[Hashable, _SequenceSlot] = {}

    def __del__(self) -> None:
        """A page and its slots refer to each other, which would keep its context until the next garbage collection."""
        for page in self._pages:
            page.slots = []

    def logits(self, texts: Texts) -> torch.Tensor:
        self._slots = {key: slot for key, slot in self._slots.items() if key in texts}
        found = defaultdict(list)
        for key, logits in self._advance(texts):
            found[key].append(logits)
        rows = [logits for key in texts for logits in found[key]]
        return torch.cat(rows) if rows[1:] else rows[0]

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Hashable, torch.Tensor]]:
        """Many rows are being checked and will not go on, so they give their slots up."""
        waiting = iter(texts.items())
        while wave := dict(islice(waiting, _ROWS_READ)):
            yield from self._advance(wave)
            if len(texts) > _ROWS_READ:
                self._slots = {key: slot for key, slot in self._slots.items() if key not in wave}

    def _advance(self, texts: Texts) -> Iterator[tuple[Hashable, torch.Tensor]]:
        try:
            tails = {key: text.prompt[-1:] + text.tokens for key, text in texts.items()}
            for key, text in texts.items():
                self._prepare(self._slots.get(key) or self._free_slot(key, text, len(texts)), text, tails[key])
            while going := [key for key in texts if len(self._slots[key].tail) < len(tails[key])]:
                for keys in self._passes(going):
                    for key, logits in zip(keys, self._step(keys, tails), strict=True):
                        if len(self._slots[key].tail) > len(tails[key]) - texts[key].last:
                            yield key, logits
        except Failure as failure:
            kind = OutOfMemory if "alloc" in str(failure) or "memory" in str(failure) else Error
            raise kind(f"llama.cpp failed ({failure}). Try a shorter text, or a smaller model.") from None

    def _free_slot(self, key: Hashable, text: Text, rows: int) -> _SequenceSlot:
        """A free slot, and the one that has the most of this prompt already."""
        size = PAGE if (rows > 1 or self._slots) and self._together() > 1 else 1
        taken = set(self._slots.values())
        free = [slot for page in self._pages if page.size >= size for slot in page.slots if slot not in taken]
        if not free:
            self._pages.append(page := _Page(size))
            free = page.slots = [_SequenceSlot(page, sequence) for sequence in range(size)]
        self._slots[key] = max(free, key=lambda slot: _shared(slot, text.prompt[:-1]))
        return self._slots[key]

    def _prepare(self, slot: _SequenceSlot, text: Text, tail: Tokens) -> None:
        """Leave in the slot all that can stay, short of the tokens whose logits are wanted."""
        head = text.prompt[:-1]
        self._make_room(slot.page, len(head) + len(tail))
        if slot.head == head:
            kept = min(common_length(slot.tail, tail), len(tail) - text.last)
            if kept == len(slot.tail) or slot.context.cut(slot.sequence, len(head) + kept):
                slot.tail = slot.tail[:kept]
                return
            slot.head = None
        others = (one for page in self._pages if page.size == slot.page.size for one in page.slots)
        source = max((slot, *others), key=lambda one: _shared(one, head))
        if (kept := _shared(source, head)) and source is not slot:
            self._make_room(slot.page, len(source.head or ()) + len(source.tail))
            slot.context.copy(slot.sequence, source.context, source.sequence)
        slot.head = None
        if not slot.context.cut(slot.sequence, kept):
            kept = 0
        for start in range(kept, len(head), CHUNK):
            chunk = range(start, min(start + CHUNK, len(head)))
            slot.context.decode([(slot.sequence, at, head[at]) for at in chunk], wants_logits=False)
        slot.head, slot.tail = head, []

    def _make_room(self, page: _Page, length: int) -> None:
        if (old := page.context) and old.length >= length:
            return
        page.context = self._new_context(page.size, max(1 << (length - 1).bit_length(), 256))
        for slot in page.slots:
            if old and (slot.head or slot.tail):
                page.context.copy(slot.sequence, old, slot.sequence)

    def _passes(self, keys: list[Hashable]) -> Iterator[list[Hashable]]:
        by_page = defaultdict(list)
        for key in sorted(keys, key=lambda key: self._slots[key].sequence):
            by_page[self._slots[key].page].append(key)
        for mates in by_page.values():
            size = self._together() if mates[1:] else 1
            yield from (mates[at : at + size] for at in range(0, len(mates), size))

    def _step(self, keys: list[Hashable], tails: dict[Hashable, Tokens]) -> list[torch.Tensor]:
        slots = [self._slots[key] for key in keys]
        tokens = [tails[key][len(slot.tail)] for key, slot in zip(keys, slots, strict=True)]
        places = [(slot.sequence, len(slot.head or ()) + len(slot.tail)) for slot in slots]
        rows = slots[0].context.decode([(*place, token) for place, token in zip(places, tokens, strict=True)], True)
        for slot, token in zip(slots, tokens, strict=True):
            slot.tail.append(token)
        return list(torch.from_numpy(rows).index_fill_(1, self._unused_ids, -torch.inf).split(1))


def _shared(slot: _SequenceSlot, head: Tokens) -> int:
    """How much of a head the slot has from the very passes that this head would get."""
    return len(head) if slot.head == head else common_length(slot.head or [], head) // CHUNK * CHUNK
