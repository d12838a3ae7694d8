"""The whole noise of a trace, as a matrix of steps by joint vocabulary."""

from typing import Any, Unpack

import orjson
import safetensors.torch
import torch

from cftokens.backends.pool import ModelLike, announce, name_of, resolve
from cftokens.backends.transformers import hub
from cftokens.core import files
from cftokens.core.errors import InputError
from cftokens.core.names import Machine, MachineOptions
from cftokens.core.stored import TraceLike, as_trace
from cftokens.core.trace import Trace
from cftokens.engine import noise_source as couplings
from cftokens.sampling.coupling import StepCoupling
from cftokens.sampling.couplings.stream import StreamCoupling
from cftokens.sampling.logit_columns import positions
from cftokens.sampling.race import Sampler
from cftokens.vocabulary import entries
from cftokens.vocabulary.joint import JointVocabulary


def export_noise(
    trace: TraceLike,
    output: files.PathLike | None = None,
    model: ModelLike = None,
    tokenizer: Any = None,
    **options: Unpack[MachineOptions],
) -> tuple[torch.Tensor, list[str]]:
    """The Gumbel noise [steps, entries] in float32, and the entries' spellings. Forced steps are NaN.

    `model` is needed only for a trace of a model that was passed in as an object.
    """
    trace, machine = as_trace(trace), Machine.of(options)
    if not (trace.settings.follows_noise and trace.settings.temperature):
        raise InputError("Greedy decoding, power sampling and rejection use no single row of noise a step to export.")
    if output is not None:
        files.check_writable(output)
    announce(model, tokenizer)
    joint = couplings.joint_for(trace.settings, machine, trace.joint_vocabulary) or _vocabulary(trace, machine)
    matrix = torch.full((len(trace.steps), len(joint.ids)), torch.nan)
    with torch.inference_mode():
        _fill(matrix, trace, joint, machine)
    if output is not None:
        tensors = {"noise": matrix, "token_ids": torch.tensor(trace.token_ids, dtype=torch.long)}
        metadata = {"entries": orjson.dumps(list(joint.ids)).decode(), "seed": str(trace.seed)}
        files.write_atomically(output, safetensors.torch.save(tensors, metadata))
    return matrix, list(joint.ids)


def _vocabulary(trace: Trace, machine: Machine) -> JointVocabulary:
    """The built vocabulary, if there is one, followed by any of the model's entries that it lacks."""
    joint = JointVocabulary.load(machine.vocab_dir)
    joint = joint if joint and joint.match == "bytes" else JointVocabulary("bytes")
    info = trace.model
    joint.add(resolve(info, machine).table if info.in_memory else hub.load_table(name_of(info), machine))
    return joint


def _fill(matrix: torch.Tensor, trace: Trace, joint: JointVocabulary, machine: Machine) -> None:
    sampled = [(at, step) for at, step in enumerate(trace.steps) if not step.forced]
    if trace.settings.coupling == "stream":
        if trace.model.device != "cpu" and not getattr(torch, trace.model.device, torch.cpu).is_available():
            raise InputError(f"This stream noise was drawn on {trace.model.device}. Export it on such a machine.")
        stream = StreamCoupling(trace.seed, torch.arange(len(joint.ids)), joint, torch.device(trace.model.device))
        for at, step in sampled:
            matrix[at] = stream.gumbels(step.index)
        return

    keys = torch.tensor([entries.key(entries.from_spelling(spelled)) for spelled in joint.ids])
    origin = trace if trace.observed else trace.origin
    noise = couplings.inherited(origin, trace.start, machine) if origin else None
    if trace.settings.coupling == "step":
        coupling = noise.onto(keys) if noise else StepCoupling(trace.seed, keys)
        for at, step in sampled:
            matrix[at] = -coupling.clocks(step.index).log()
        return

    model = resolve(trace.model, machine).under("clock")  # how far clocks have run depends on its probabilities
    own = noise.onto(model.columns.keys) if noise else couplings.fresh(model, "clock")(trace.seed)
    sampler, columns = Sampler(model.columns, trace.settings), positions(keys, model.columns.keys)
    idle, inside = own.onto(keys).clocks(0), columns < model.columns.width
    for at, logits in enumerate(model.scan(trace.prompt_token_ids, trace.token_ids, not model.steady)):
        if not trace.steps[at].forced:
            matrix[at] = -idle.masked_scatter(inside, own.clocks(0).cpu()[columns[inside]]).log()
            sampler.follow(logits, own, trace.steps[at])
