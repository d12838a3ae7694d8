"""A change to single calls: from the factuals to the requests that write their counterfactuals."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from cftokens.backends.protocol import Model, Text
from cftokens.base.errors import InputError
from cftokens.base.spelling import flag
from cftokens.engine.arm import RIVALS, Request
from cftokens.engine.change import Change
from cftokens.engine.edits import Edit, NoMatch, check_editable
from cftokens.engine.noise_source import origin_for
from cftokens.engine.processors.batch import batch_for
from cftokens.engine.session import Session, Setup
from cftokens.options.names import LoadOptions
from cftokens.options.settings import Settings
from cftokens.records.changes import changes_between
from cftokens.records.comparison import check_same_prompt
from cftokens.records.trace import Trace
from cftokens.sampling import noise
from cftokens.sampling.filters import distribution
from cftokens.text.constraints import OPTIONS

_LIKELY = 0.9  # a random token comes from the likeliest others that hold this much of their mass
_TEXTS_AT_ONCE = 64


class Rewrite:
    def __init__(self, session: Session, change: Change) -> None:
        change.refuse_program()
        self.session = session
        self.change = change

    def setup(self, factual: Trace) -> Setup:
        setup = self.session.setup(self.change.options, base=factual.settings)
        _check_hindsight(factual, setup.settings)
        inherits = factual.is_hindsight and setup.settings.seed == factual.seed
        model = factual.model if self.change.model is None else self.change.model
        self.session.check(model, setup, inherits, self.change.options.edit.changes_text)
        self.session.pool.register(self.change.model, setup.load)
        return replace(setup, draft=setup.draft or factual.draft)

    def check_match(self, factual: Trace) -> None:
        """Raises `NoMatch` if the edit has no place in this text. No model is needed."""
        edit = self.change.options.edit
        if edit.replace_token is None:
            self._check_format(Edit.of(factual, edit))
            return
        check_editable(factual)
        step = _random_step(factual) if edit.replace_token == "random" else edit.replace_token[0]
        if step >= len(factual.steps):
            raise NoMatch(f"--replace-token: the text has {len(factual.steps)} steps, counted from 0. Choose one.")
        if edit.hold_until and edit.hold_until not in factual.text[factual.offsets[step + 1] :]:
            raise NoMatch(
                f"--hold-until: {edit.hold_until!r} is not in the generated text after step {step}. Change it."
            )

    def _check_format(self, edit: Edit) -> None:
        """Where the model thinks, only its tokens tell where the reply begins. `requests` checks those."""
        factual = edit.factual
        if not edit.forced_text or factual.reasoning is not None:
            return
        sampling = self.change.options.sampling
        constraint = factual.settings.changed({name: sampling.get(name) for name in OPTIONS}).constraint
        if constraint and constraint.option != "grammar" and not constraint.can_begin_with(edit.forced_text):
            raise NoMatch(
                f"The edited text does not fit {flag(constraint.option)}: {edit.forced_text[-80:]!r}. Change the edit,"
                f" or drop the constraint with {flag('to_' + constraint.option)} ''.",
                in_python={f"to_{constraint.option}": constraint.option},
            )

    def requests(self, factuals: Sequence[Trace], seeds: Sequence[int], rivals: int = RIVALS) -> list[Request]:
        """For factuals of one arm."""
        first, session, setup = factuals[0], self.session, self.setup(factuals[0])
        prompts = [self.change.options.chat.applied_to(factual.prompt, self.change.prompt) for factual in factuals]

        # Edits and noise come first: they may need the factual's model, which must leave before the other comes.
        edits = self._edits(factuals, setup.load)
        same_noise = (seeds[0], setup.settings.coupling) == (first.seed, first.settings.coupling)
        origins = [origin_for(edit.factual, edit.start) if same_noise else None for edit in edits]
        noises = [
            session.noise.inherited(origin, edit.start, setup.load) if origin else None
            for origin, edit in zip(origins, edits, strict=True)
        ]

        # A name without the dtype that the factual asked for is a change of dtype.
        target = session.pool.again(first.model, self.change.model, setup.load, keep_dtype=False)
        arm = session.arm(target, setup, rivals, first.joint_vocabulary if same_noise else None)
        requests = []
        for factual, prompt, seed, edit, origin, own in zip(
            factuals, prompts, seeds, edits, origins, noises, strict=True
        ):
            same_ids = prompt == factual.prompt and target.info == factual.model and not target.info.in_memory
            ids = factual.prompt_token_ids if same_ids else target.encode(prompt)
            # In a batch, one row's long guess would lengthen the pass of all the others.
            expected = expected_tokens(factual, target) if same_noise and len(factuals) == 1 else {}
            forced = edit.forced(target, prompt), len(edit.forced_text), edit.start
            changes = changes_between(factual, target.info, prompt, replace(arm.settings, seed=seed), edit.words)
            earlier = factual.earlier if isinstance(self.change.prompt, str | None) else ()
            requests.append(
                Request(arm, prompt, ids, seed, *forced, origin, own, expected, earlier=earlier, changes=changes)
            )
            requests[-1].check_allowed([token for token, _ in requests[-1].forced], "The edited text")
        if prompts[0] == first.prompt and target.info.vocabulary == first.model.vocabulary:
            check_same_prompt((first.model.label, target.info.label), (first.prompt_token_ids, requests[0].prompt_ids))
        return requests

    def _edits(self, factuals: Sequence[Trace], load: LoadOptions) -> list[Edit]:
        options = self.change.options.edit
        if options.replace_token is None:
            return [Edit.of(factual, options) for factual in factuals]
        for factual in factuals:
            self.check_match(factual)
        model = self.session.noise.writer(factuals[0], load)
        places = [options.replace_token] * len(factuals)
        if options.replace_token == "random":
            starts = range(0, len(factuals), _TEXTS_AT_ONCE)
            places = [place for at in starts for place in _random_tokens(model, factuals[at : at + _TEXTS_AT_ONCE])]
        return [
            Edit.of_token(factual, step, token, model.table, model.strips_space(factual.prompt), options)
            for factual, (step, token) in zip(factuals, places, strict=True)
        ]


def _random_step(factual: Trace) -> int:
    steps = [at for at, step in enumerate(factual.steps) if step.text and not step.forced]
    if factual.settings.constraint:  # it may have allowed just one token
        steps = [at for at in steps if factual.steps[at].runner_up]
    if not steps:
        raise NoMatch("--replace-token random: the text has no sampled token to replace. Choose another trace.")
    return steps[int(noise.uniform(factual.seed, "edit", 0) * len(steps))]


@torch.inference_mode()
def _random_tokens(model: Model, factuals: Sequence[Trace]) -> list[tuple[int, int]]:
    """A step and a token for each. They come from the factual's seed, on a stream that no text uses."""
    steps, columns, places = list(map(_random_step, factuals)), model.columns, {}
    no_text = columns.tensor(
        [token for token, piece in model.table.pieces.items() if not piece and token < columns.width]
    )
    texts = {at: Text(one.prompt_token_ids, one.token_ids[: steps[at]]) for at, one in enumerate(factuals)}
    prompts = {at: one.prompt for at, one in enumerate(factuals)}
    for at, logits in batch_for(model, factuals[0].settings, texts, prompts).read(texts):
        factual, written = factuals[at], factuals[at].token_ids[steps[at]]
        twins = columns.tensor(columns.twins.get(columns.leader(written), [written]))
        others = logits.index_fill(1, no_text, -torch.inf).index_fill_(1, twins, -torch.inf)
        if factual.settings.constraint and others.isneginf().all():  # all that it allowed besides was to stop
            others = logits.index_fill(1, twins, -torch.inf)
        p = distribution(others, Settings(temperature=factual.settings.temperature or 1, top_p=_LIKELY))
        clocks = noise.exponentials([noise.row_key(factual.seed, "edit", 1)], columns.keys)
        places[at] = steps[at], int((columns.merged(p) / clocks).argmax())
    return [places[at] for at in texts]


def _check_hindsight(factual: Trace, settings: Settings) -> None:
    """An observation lives in its noise alone, so an arm that does not use that noise would ignore it."""
    ignores = settings.coupling != factual.settings.coupling or not settings.follows_noise
    if factual.is_hindsight and ignores and settings.seed == factual.seed:
        raise InputError(
            f"The observed text's noise was drawn for --coupling {factual.settings.coupling}. It cannot go with"
            " another coupling, --decoder power or --accept rejection. Drop that change."
        )


def expected_tokens(factual: Trace, target: Model) -> dict[int, int]:
    """The factual as a free draft."""
    if not (target.reads(factual) and factual.settings.follows_noise):
        return {}
    return {step.index: step.token_id for step in factual.steps if not step.forced}
