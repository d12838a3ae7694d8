"""The one place that turns a trace back into its noise."""

from dataclasses import replace

import torch

from cftokens.backends.pool import ModelPool
from cftokens.backends.protocol import Model, Tokens
from cftokens.base.errors import InputError
from cftokens.engine.rounding import still_writes
from cftokens.engine.teacher_forcing import scan_trace, teacher_force
from cftokens.options.names import LoadOptions
from cftokens.options.settings import Settings
from cftokens.records.trace import Trace
from cftokens.sampling.coupling import Coupling, coupling_named
from cftokens.sampling.filters import distribution
from cftokens.sampling.hindsight import Evidence, Matrix
from cftokens.sampling.race import Sampler, parts_of
from cftokens.text.joint_vocabulary import JointVocabulary
from cftokens.text.prompt import Prompt


class NoiseSource:
    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        # The last observed text. Its samples and their counterfactuals share its evidence, so the model
        # that it came from need not be loaded again.
        self._observed: tuple[tuple, Evidence] | None = None

    def of(self, trace: Trace, load: LoadOptions) -> Coupling | None:
        """The noise that a trace's first sampled token met, or None if its seed alone gives that."""
        origin = trace if trace.observed else trace.origin
        return self.inherited(origin, trace.start, load) if origin else None

    @torch.inference_mode()
    def inherited(self, origin: Trace, start: int, load: LoadOptions) -> Coupling:
        """The noise of `origin` as it stood at index `start`. This may load the model that wrote it."""
        kind, coupling = coupling_named(origin.settings.coupling), None
        if origin.observed:
            coupling = kind.posterior(origin.seed, self._evidence_of(origin, load))
        elif origin.origin:
            coupling = self.inherited(origin.origin, min(start, origin.start), load)
        if coupling and not (kind.has_memory and start > origin.start):
            return coupling

        model = self.writer(origin, load)
        coupling = coupling.onto(model.columns.keys) if coupling else kind(origin.seed, model.columns.keys)
        used = [step for step in origin.steps if step.forced or step.index < start]
        sampler = Sampler(model.columns, origin.settings)
        for logits, step in zip(scan_trace(model, origin, len(used)), used, strict=True):
            sampler.follow(logits, coupling, step)
        return coupling

    def writer(self, trace: Trace, load: LoadOptions) -> Model:
        """The model as it was when it wrote the trace, whatever the options change for the work at hand."""
        load = replace(load.without_variant(), int8_threshold=None)
        model = self._pool.get(trace.model, load).for_coupling(trace.settings.coupling)
        if not still_writes(model, trace):
            raise InputError(
                f"This noise must be worked out from {trace.model.label} as it was for the factual, and that object has"
                " changed since. Leave it as it was, and make the change to a copy."
            )
        return model

    def remember(self, observed: Trace, evidence: Evidence) -> None:
        self._observed = _observation(observed), evidence

    def _evidence_of(self, trace: Trace, load: LoadOptions) -> Evidence:
        if self._observed and self._observed[0] == _observation(trace):
            return self._observed[1]
        model = self.writer(trace, load)
        evidence = evidence_for(model, trace.settings, trace.prompt, trace.prompt_token_ids, trace.token_ids)
        self.remember(trace, evidence)
        return evidence


def _observation(trace: Trace) -> tuple:
    """A hook changes a model without changing its `info`, so the probabilities that it gave are part of this."""
    chances = [step.logprob for step in trace.steps]
    return trace.model, replace(trace.settings, seed=0), trace.prompt_token_ids, trace.token_ids, chances


def joint_for(settings: Settings, load: LoadOptions, fingerprint: str | None = None) -> JointVocabulary | None:
    """The vocabulary that the coupling draws over, if it needs one."""
    if not coupling_named(settings.coupling).needs_vocabulary:
        return None
    joint = JointVocabulary.load(load.vocab_dir)
    if joint is None:
        raise InputError(
            f"--coupling {settings.coupling} draws over a joint vocabulary, and {load.vocab_dir} holds none."
            " Run `cftokens build-vocab --match string --models ...`, or set --vocab-dir."
        )
    if fingerprint not in (None, joint.fingerprint):
        raise InputError(
            f"The trace's noise was drawn over another joint vocabulary than the one in {load.vocab_dir}."
            " Point --vocab-dir at the one that made it."
        )
    return joint


def origin_for(factual: Trace, start: int) -> Trace | None:
    """The trace to keep, so that the noise of `factual` can be had again from index `start` on."""
    if factual.observed or (coupling_named(factual.settings.coupling).has_memory and start > factual.start):
        if not factual.settings.follows_noise:
            raise InputError("A power-sampled text has no clocks to go on from. Edit one made with --coupling step.")
        return replace(factual, steps=[replace(step, others=()) for step in factual.steps])
    return factual.origin


@torch.inference_mode()
def evidence_for(model: Model, settings: Settings, prompt: Prompt, prompt_ids: Tokens, tokens: Tokens) -> Evidence:
    """What `model` thought at each step of a text, which must be one that it could have written."""
    columns = model.columns
    probabilities = Matrix(len(tokens), columns.width)
    winners, chances, twin_ranges = [columns.leader(token) for token in tokens], [], {}
    blocks = teacher_force(model, [(prompt_ids, tokens)], not model.keeps_tokens, settings=settings, prompts=[prompt])
    distributions = (distribution(block[part], settings) for _, block in blocks for part in parts_of(block))
    for at, (own, p) in enumerate(
        row for some in distributions for row in torch.stack([some, columns.merged(some)], 1).cpu()
    ):
        token, probabilities[at] = tokens[at], p
        chances.append(float(p[winners[at]]))
        if not own[token] > 1e-280 or not (settings.temperature or own.argmax() == token):
            raise InputError(
                f"{model.info.label} cannot have written token {at + 1}, {model.table.label(tokens[at])!r},"
                " under these sampling settings. Raise --temperature, or loosen --top-k, --top-p or --min-p."
            )
        if twins := columns.twins.get(winners[at]):
            low = float(own[twins[: twins.index(token)]].sum()) / chances[-1]
            twin_ranges[at] = (low, min(low + float(own[token]) / chances[-1], 1))
    return Evidence(columns.keys.cpu(), probabilities, winners, chances, twin_ranges)
