"""The counterfactual of every row of a run: shared between workers, and resumable at any row."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from cftokens.core.edit_options import EditOptions
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.prompt import ChatOptions, Prompt
from cftokens.core.serialization import to_data
from cftokens.core.stored import read_run
from cftokens.core.trace import Trace, parse
from cftokens.engine.conversation import turn_seed
from cftokens.engine.counterfactuals import Change
from cftokens.engine.edits import NoMatch
from cftokens.engine.generation import generate
from cftokens.runs.plan import Shard, sample_seed
from cftokens.runs.runfile import RunFile
from cftokens.scoring.ledger import key_of

_ROWS_AT_ONCE = 512  # their noise is worked out together, which may need the factual's model


class RunEdit:
    """Making one reads the factuals and checks the output, and loads no weights."""

    def __init__(self, source: PathLike, change: Change, output: PathLike) -> None:
        self._source, self._change, self._output = source, change, output
        self._slots: dict[tuple[str, int | None], int] = {}
        self._keys: list[str] = []
        left_out, asked, refusal = set(), None, None
        for factual in read_run(source):
            asked = asked or self._asked(factual)
            try:
                change.check_match(factual)
            except NoMatch as error:
                refusal = refusal or error
                left_out.add(_name(factual))
                continue
            if self._slots.setdefault(_name(factual), len(self._slots)) == len(self._keys):
                made_by = to_data(factual.model), factual.settings.options(), factual.prompt_token_ids
                self._keys.append(key_of(asked, made_by, factual.token_ids))
        if not self._slots:
            raise InputError(f"The edit matches no row of {source}. In the first, {refusal}")
        self.rows, self.left_out = len(self._slots), len(left_out)
        self.file = RunFile(output, self.rows, self._place)
        self.file.refresh()

    def fill(self, shard: Shard, batch_size: int) -> Iterator[None]:
        """Generate the missing rows, and yield after each."""
        base = self._change.options.get("seed")
        for _, alike in groupby(
            self._missing(shard), lambda one: (one.model, one.draft, replace(one.settings, seed=0))
        ):
            while some := list(islice(alike, _ROWS_AT_ONCE)):
                seeds = [one.seed if base is None else _seed(base, one) for one in some]
                for number, trace in generate(self._change.requests(some, seeds, rivals=1), batch_size):
                    factual, slot = some[number], self._slots[_name(some[number])]
                    stats = trace.stats | {"counterfactual_of": self._keys[slot]}
                    self.file.append(slot, replace(trace, id=factual.id, sample=factual.sample, stats=stats))
                    yield

    def _missing(self, shard: Shard) -> Iterator[Trace]:
        wanted = {name: slot for name, slot in self._slots.items() if slot % shard.count == shard.index}
        for factual in read_run(self._source) if self.file.done < self.rows else ():
            if (slot := wanted.pop(_name(factual), None)) is not None and not self.file.has(slot):
                yield factual

    def _asked(self, factual: Trace) -> tuple:
        """The change, in a form that is the same whenever the change is."""
        change, setup = self._change, self._change.setup(factual)
        model = change.model is not None and change.session.pool.identity(change.model, setup.load)
        chat = Prompt.of(change.prompt or "", **ChatOptions.among(change.options))
        given = sorted(ChatOptions.among(change.options)), to_data(chat) | {"date": None}
        loading = setup.load.quantize, setup.load.dtype, setup.load.int8_threshold
        settings = setup.settings.options() | {"seed": change.options.get("seed")}
        return model, given, loading, settings, EditOptions.among(vars(change.edit))

    def _place(self, row: Any, where: str) -> int:
        try:
            slot = self._slots[str(row["id"]), row["sample"]]
            if row["stats"]["counterfactual_of"] == self._keys[slot]:
                return slot
        except (KeyError, TypeError):
            parse(row, where)  # it may be no trace at all
        raise InputError(
            f"Cannot resume {self._output}: it was made from another run, or with other changes. Choose another output."
        )


def _seed(base: int, row: Trace) -> int:
    """The one that a run with the seed `base` gives this row."""
    return turn_seed(sample_seed(base, row.id or 0, row.sample or 0), len(row.earlier))


def _name(row: Trace) -> tuple[str, int | None]:
    return str(row.id), row.sample
