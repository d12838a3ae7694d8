"""Scheduling rows into passes: who shares a lane, and how a newcomer's prompt is read.

A newcomer starts from the cached row that has most of its tokens, and reads the rest apart from the rows under way.
Then it takes a place in a lane of about its own length.
"""

import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from operator import attrgetter, itemgetter

import torch

from cftokens.backends.out_of_memory import explaining_memory
from cftokens.backends.protocol import Texts, Tokens, common_length
from cftokens.backends.transformers.lane import EncoderDecoderLane, Lane, Rules, Slot, StateLane, is_step
from cftokens.backends.transformers.network import Network
from cftokens.sampling.logit_columns import LogitColumns

_CPU_CHUNK, _GPU_CHUNK = 256, 2048  # tokens in a pass that reads prompts
_PASS = 16  # what a pass costs by itself, in tokens
_PADDING = 512  # positions of padding a row that are cheaper than a second lane

Rows = dict[Hashable, Tokens]
_first, _tokens = itemgetter(0), attrgetter("tokens")


class LaneBatch:
    def __init__(self, network: Network, columns: LogitColumns, rules: Rules) -> None:
        self._network, self._columns, self._rules = network, columns, rules
        self._chunk = _CPU_CHUNK if network.device.type == "cpu" else _GPU_CHUNK
        self._slots: dict[Hashable, Slot] = {}
        #: A prompt that is being read ahead. No other row may take its lane.
        self._ahead: Slot | None = None

    def logits(self, texts: Texts) -> torch.Tensor:
        rows = self._rows(texts)
        ends = {key: max(len(rows[key]) - text.last, self._rules.shortest) for key, text in texts.items()}
        new = {key: rows[key][: ends[key]] for key in texts if key not in self._slots}
        # A row on its own is read in one pass: always, if its tokens depend on the passes.
        whole = len(rows) == 1 and (not self._rules.keeps_tokens or all(len(row) < self._chunk for row in new.values()))
        if new and self._rules.merges and not whole:
            deque(self._admit(texts, new, dict.fromkeys(new, 0)), 0)
        self._slots = {key: self._slots[key] for key in texts if key in self._slots}

        parts: list[torch.Tensor] = []
        places: dict[Hashable, int] = {}
        total = 0
        for lane, keys in self._lanes(texts, rows):
            last = max(texts[key].last for key in keys)
            parts.append(self._pass(lane, {key: rows[key] for key in keys}, last).flatten(0, 1))
            places |= {key: total + last * place for place, key in enumerate(keys, 1)}
            total += len(parts[-1])
        logits = torch.cat(parts) if parts[1:] else parts[0]
        order = [at for key, text in texts.items() for at in range(places[key] - text.last, places[key])]
        return logits if order == list(range(total)) else logits.index_select(0, self._columns.tensor(order))

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Hashable, torch.Tensor]]:
        rows, wanted = self._rows(texts), {key: text.last for key, text in texts.items()}
        if not stepwise:
            yield from self._admit(texts, rows, wanted)
            return
        for key, row in rows.items():
            ends = list(range(len(row) - wanted[key] + 1, len(row) + 1))
            yield from self._read_alone(self._new_lane(texts, [key]), key, row, wanted[key], ends)

    def read_ahead(self, prompt: Tokens, most: int) -> bool:
        cached = sorted(filter(None, [self._ahead, *self._slots.values()]), key=_tokens)
        slot, shared = _closest(cached, prompt[:-1])
        is_own = slot is not None and slot is self._ahead
        if len(prompt) - shared <= most:
            if slot and is_own:
                self._slots[object()], self._ahead = slot, None
            return True
        lane = slot.lane if slot and is_own else Lane(self._network, self._rules)
        with explaining_memory():
            lane.read([prompt[: shared + most]], [slot], 1)
        (self._ahead,) = lane.slots
        return False

    def clear(self) -> None:
        self._slots = {}

    def _rows(self, texts: Texts) -> Rows:
        return {key: (self._network.decoder_start or text.prompt) + text.tokens for key, text in texts.items()}

    def _new_lane(self, texts: Texts, keys: list[Hashable]) -> Lane:
        if self._network.has_encoder:
            return EncoderDecoderLane(self._network, self._rules, [texts[key].prompt for key in keys])
        return (Lane if self._network.rewinds else StateLane)(self._network, self._rules)

    def _pass(self, lane: Lane, rows: Rows, last: int) -> torch.Tensor:
        with explaining_memory():
            logits = lane.read(list(rows.values()), [self._slots.get(key) for key in rows], last)
        self._slots |= dict(zip(rows, lane.slots, strict=True))
        logits = logits.to(self._columns.device)
        return logits.index_fill(2, self._columns.unused_ids, -torch.inf) if len(self._columns.unused_ids) else logits

    def _lanes(self, texts: Texts, rows: Rows) -> Iterator[tuple[Lane, list[Hashable]]]:
        """Each lane and its rows. Lanes merge, from the narrowest up, where that adds little padding."""
        by_lane = defaultdict(list)
        for key in rows:
            by_lane[self._slots[key].lane if key in self._slots else (key,)].append(key)
        groups: list[list[Hashable]] = []
        below = 0
        for width, keys in sorted(((max(len(rows[k]) for k in keys), keys) for keys in by_lane.values()), key=_first):
            narrower = groups[-1] if groups else []
            fits = self._rules.pads or (width == below and self._network.has_state)
            uncached = narrower and fits and not self._slots.keys() & {keys[0], narrower[0]}
            cheap = len(narrower) * (width - below) <= _PADDING * (len(narrower) + len(keys))
            if narrower and cheap and (self._rules.merges or uncached):
                narrower += keys
            else:
                groups.append(keys)
            below = width
        for keys in groups:
            lanes = Counter(self._slots[key].lane for key in keys if key in self._slots)
            lane = lanes.most_common(1)[0][0] if lanes else self._new_lane(texts, keys)
            if (
                isinstance(lane, StateLane)
                and lane.cache is not None
                and keys[1:]
                and not self._steps(texts, rows, keys)
            ):
                yield from ((self._new_lane(texts, [key]), [key]) for key in keys)
            else:
                yield lane, self._in_lane_order(lane, keys)

    def _steps(self, texts: Texts, rows: Rows, keys: list[Hashable]) -> bool:
        plain = all(texts[key].last == 1 for key in keys)
        return plain and is_step([rows[key] for key in keys], [self._slots[key] for key in keys])

    def _in_lane_order(self, lane: Lane, keys: list[Hashable]) -> list[Hashable]:
        """Rows keep their place in the lane if they can, and the others fill the gaps."""
        stay = {slot.row: key for key in keys if (slot := self._slots.get(key)) and slot.lane is lane}
        staying = {key for place, key in stay.items() if place < len(keys)}
        others = (key for key in keys if key not in staying)
        return [stay[place] if place in stay else next(others) for place in range(len(keys))]

    def _admit(self, texts: Texts, rows: Rows, wanted: dict[Hashable, int]) -> Iterator[tuple[Hashable, torch.Tensor]]:
        """Read new rows, in waves. One that shares much with another waits for it, and starts from its cache."""
        waiting = sorted(rows, key=rows.__getitem__)
        while waiting:
            cached = sorted(self._slots.values(), key=_tokens) if self._rules.merges else []
            fresh: dict[Hashable, int] = {}
            later, previous = [], None
            for key in waiting:
                reusable = rows[key][: len(rows[key]) - wanted[key]]
                slot, shared = _closest(cached, reusable)
                if previous and self._rules.merges and common_length(reusable, previous) >= shared + _PASS:
                    later.append(key)
                    continue
                if slot:
                    self._slots[key] = slot
                if shared < len(rows[key]):
                    fresh[key], previous = len(rows[key]) - shared, rows[key]
            for keys in self._passes(rows, fresh):
                lane = self._new_lane(texts, keys)
                if fresh[keys[0]] > self._chunk:
                    (key,) = keys
                    yield from self._read_alone(lane, key, rows[key], wanted[key], self._ends(rows, fresh, wanted, key))
                    continue
                logits = self._pass(lane, {key: rows[key] for key in keys}, max(1, *(wanted[key] for key in keys)))
                yield from ((key, own[-wanted[key] :]) for key, own in zip(keys, logits, strict=True) if wanted[key])
            waiting = later

    def _passes(self, rows: Rows, fresh: dict[Hashable, int]) -> list[list[Hashable]]:
        """Rows with about as much to compute share a pass, up to the size of a chunk."""
        passes: list[list[Hashable]] = []
        for key in sorted(fresh, key=fresh.__getitem__, reverse=True):
            mates = [*passes[-1], key] if passes and self._rules.pads else [key]
            size, useful = len(mates) * fresh[mates[0]], sum(fresh[mate] for mate in mates)
            alike = abs(len(rows[key]) - len(rows[mates[0]])) <= _PADDING
            if mates[1:] and alike and size <= min(self._chunk, useful + _PASS):
                passes[-1] = mates
            else:
                passes.append([key])
        return passes

    def _ends(self, rows: Rows, fresh: dict[Hashable, int], wanted: dict[Hashable, int], key: Hashable) -> list[int]:
        """Where a long row's chunks end. A model whose cache is not ours to arrange reads the prompt whole."""
        length = len(rows[key])
        start = length - (fresh[key] if self._rules.merges else wanted[key])
        return [*range(max(start + self._chunk, self._rules.shortest), length, self._chunk), length]

    def _read_alone(
        self, lane: Lane, key: Hashable, row: Tokens, wanted: int, ends: list[int]
    ) -> Iterator[tuple[Hashable, torch.Tensor]]:
        given = len(row) - wanted
        for end in ends:
            logits = self._pass(lane, {key: row[:end]}, max(end - given, 1))[0]
            if end > given:
                given = end
                yield key, logits


def _closest(cached: list[Slot], row: Tokens) -> tuple[Slot | None, int]:
    """Among sorted slots, the one that begins most like `row`, and how many tokens they share."""
    at = bisect.bisect(cached, row, key=_tokens)
    neighbours = [(common_length(row, slot.tokens), slot) for slot in cached[max(at - 1, 0) : at + 1]]
    shared, slot = max(neighbours, key=_first, default=(0, None))
    return (slot, shared) if slot and shared >= max(slot.floor, 1) else (None, 0)
