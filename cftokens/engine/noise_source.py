"""The noise that a generation starts from: fresh from its seed, or inherited from another trace."""

from collections.abc import Callable
from dataclasses import replace

import torch

from cftokens.backends.pool import resolve
from cftokens.backends.protocol import Model
from cftokens.core.errors import InputError
from cftokens.core.names import Machine
from cftokens.core.settings import Settings
from cftokens.core.trace import Trace
from cftokens.engine.rounding import still_writes
from cftokens.sampling.coupling import Coupling, StepCoupling
from cftokens.sampling.couplings.clock import ClockCoupling
from cftokens.sampling.couplings.stream import StreamCoupling, joint_positions
from cftokens.sampling.filters import distribution
from cftokens.sampling.hindsight import Evidence, HindsightClockCoupling, HindsightStepCoupling
from cftokens.sampling.race import Sampler
from cftokens.vocabulary.joint import JointVocabulary

# The evidence of the last observed text. Its samples and their counterfactuals share it, so the
# model that it came from need not be loaded again.
_evidence: dict[tuple, Evidence] = {}


def joint_for(settings: Settings, machine: Machine, fingerprint: str | None = None) -> JointVocabulary | None:
    """The vocabulary that the stream coupling draws over. The others need none."""
    if settings.coupling != "stream":
        return None
    joint = JointVocabulary.load(machine.vocab_dir)
    if joint is None:
        raise InputError(
            f"--coupling stream draws over a joint vocabulary, and {machine.vocab_dir} holds none."
            " Run `cftokens build-vocab --match string --models ...`, or set --vocab-dir."
        )
    if fingerprint not in (None, joint.fingerprint):
        raise InputError(
            f"The trace's stream noise was drawn over another joint vocabulary than the one in {machine.vocab_dir}."
            " Point --vocab-dir at the one that made it."
        )
    return joint


def fresh(model: Model, coupling: str, joint: JointVocabulary | None = None) -> Callable[[int], Coupling]:
    """A function from a seed to that seed's noise."""
    keys = model.columns.keys
    if joint:
        positions = joint_positions(joint, model.columns)
        return lambda seed: StreamCoupling(seed, positions, joint, model.network.device)
    if coupling == "clock":
        host_keys = keys.cpu().numpy()
        return lambda seed: ClockCoupling(seed, keys, host_keys)
    return lambda seed: StepCoupling(seed, keys)


def origin_for(factual: Trace, start: int) -> Trace | None:
    """The trace to keep, so that the noise of `factual` can be had again from index `start` on."""
    if factual.observed or (factual.settings.coupling == "clock" and start > factual.start):
        if not factual.settings.follows_noise:
            raise InputError("A power-sampled text has no clocks to go on from. Edit one made with --coupling step.")
        return replace(factual, steps=[replace(step, others=()) for step in factual.steps])
    return factual.origin


def inherited(origin: Trace, start: int, machine: Machine) -> Coupling:
    """The noise of `origin` as it stood at index `start`. This may load the model that wrote it."""
    coupling = None
    if origin.observed:
        coupling = posterior(origin.settings, _evidence_of(origin, machine))
    elif origin.origin:
        coupling = inherited(origin.origin, min(start, origin.start), machine)
    used = [step for step in origin.steps if step.forced or step.index < start]
    if coupling and (origin.settings.coupling != "clock" or start <= origin.start):
        return coupling

    model = _writer(origin, machine)
    coupling = coupling.onto(model.columns.keys) if coupling else fresh(model, origin.settings.coupling)(origin.seed)
    sampler = Sampler(model.columns, origin.settings)
    scan = model.scan(origin.prompt_token_ids, origin.token_ids[: len(used)], stepwise=not model.steady)
    for logits, step in zip(scan, used, strict=True):
        sampler.follow(logits, coupling, step)
    return coupling


def posterior(settings: Settings, evidence: Evidence) -> Coupling:
    if settings.coupling == "clock":
        return HindsightClockCoupling(settings.seed, evidence)
    return HindsightStepCoupling(settings.seed, evidence.keys, evidence)


def weigh(model: Model, settings: Settings, prompt_ids: list[int], tokens: list[int]) -> Evidence:
    """What `model` thought at each step of a text, which must be one that it could have written."""
    _evidence.clear()
    model, columns = model.under(settings.coupling), model.columns
    probabilities = torch.empty(len(tokens), columns.width)
    winners, chances, twin_ranges = [columns.leader(token) for token in tokens], [], {}
    for at, logits in enumerate(model.scan(prompt_ids, tokens, stepwise=not model.steady)):
        own, token = distribution(logits[None], settings), tokens[at]
        probabilities[at] = p = columns.merged(own)[0]
        chances.append(float(p[winners[at]]))
        if not own[0, token] > 1e-280 or not (settings.temperature or own.argmax() == token):
            raise InputError(
                f"{model.info.label} cannot have written token {at + 1}, {model.table.label(tokens[at])!r},"
                " under these sampling settings. Raise --temperature, or loosen --top-k, --top-p or --min-p."
            )
        if twins := columns.twins.get(winners[at]):
            low = float(own[0, twins[: twins.index(token)]].sum()) / chances[-1]
            twin_ranges[at] = (low, min(low + float(own[0, token]) / chances[-1], 1))
    evidence = Evidence(columns.keys.cpu(), probabilities, winners, chances, twin_ranges)
    _evidence[model.info, replace(settings, seed=0), tuple(prompt_ids), tuple(tokens)] = evidence
    return evidence


def _evidence_of(trace: Trace, machine: Machine) -> Evidence:
    key = (trace.model, replace(trace.settings, seed=0), tuple(trace.prompt_token_ids), tuple(trace.token_ids))
    if key in _evidence:
        return _evidence[key]
    return weigh(_writer(trace, machine), trace.settings, trace.prompt_token_ids, trace.token_ids)


def _writer(trace: Trace, machine: Machine) -> Model:
    model = resolve(trace.model, machine).under(trace.settings.coupling)
    if not still_writes(model, trace):
        raise InputError(
            f"This noise must be worked out from {trace.model.label} as it was for the factual, and that object has"
            " changed since. Leave it as it was, and make the change to a copy."
        )
    return model
