"""The whole noise of a trace, as a matrix of steps by joint vocabulary."""

from typing import Any, Unpack

import orjson
import safetensors.torch
import torch

from cftokens.api.keywords import LoadKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.base.outputs import refuse_replacing
from cftokens.engine.noise_source import joint_for
from cftokens.engine.session import session
from cftokens.engine.teacher_forcing import scan_trace
from cftokens.options.names import LoadOptions
from cftokens.records.stored import TraceLike, as_trace
from cftokens.records.trace import Trace
from cftokens.sampling.coupling import coupling_named
from cftokens.sampling.couplings.stream import StreamCoupling
from cftokens.sampling.logit_columns import positions
from cftokens.sampling.race import Sampler
from cftokens.text import entries
from cftokens.text.joint_vocabulary import JointVocabulary


def export_noise(
    trace: TraceLike,
    output: files.PathLike | None = None,
    model: ModelLike = None,
    tokenizer: Any = None,
    **options: Unpack[LoadKeywords],
) -> tuple[torch.Tensor, list[str]]:
    """The Gumbel noise [steps, entries] in float32, and the entries' spellings. Forced steps are NaN.

    `model` is needed only for a trace of a model that was passed in as an object.
    """
    refuse_replacing([output], [trace, model, options])
    trace, load = as_trace(trace), LoadOptions.of(options)
    if trace.model.hides_tokens:
        raise InputError(f"This text is a whole reply of {trace.model.label}, so it has no steps to export noise for.")
    if not (trace.settings.follows_noise and trace.settings.temperature):
        raise InputError("Greedy decoding, power sampling and rejection use no single row of noise a step to export.")
    if output is not None:
        files.check_writable(output)
        refuse_replacing([output], [trace.model.name])
    session.pool.register(paired(model, tokenizer), load)
    joint = joint_for(trace.settings, load, trace.joint_vocabulary) or _vocabulary(trace, load)
    matrix = torch.full((len(trace.steps), len(joint.ids)), torch.nan)
    with torch.inference_mode():
        _fill(matrix, trace, joint, load)
    if output is not None:
        tensors = {"noise": matrix, "token_ids": torch.tensor(trace.token_ids, dtype=torch.long)}
        metadata = {"entries": orjson.dumps(list(joint.ids)).decode(), "seed": str(trace.seed)}
        files.write_atomically(output, safetensors.torch.save(tensors, metadata))
    return matrix, list(joint.ids)


def _vocabulary(trace: Trace, load: LoadOptions) -> JointVocabulary:
    """The built vocabulary, if there is one, followed by any of the model's entries that it lacks."""
    joint = JointVocabulary.load(load.vocab_dir)
    joint = joint if joint and joint.match == "bytes" else JointVocabulary("bytes")
    joint.add(session.pool.table(trace.model, load)[1])
    return joint


def _fill(matrix: torch.Tensor, trace: Trace, joint: JointVocabulary, load: LoadOptions) -> None:
    sampled = [(at, step) for at, step in enumerate(trace.steps) if not step.forced]
    if trace.settings.coupling == "stream":
        if trace.model.device != "cpu" and not getattr(torch, trace.model.device, torch.cpu).is_available():
            raise InputError(f"This stream noise was drawn on {trace.model.device}. Export it on such a machine.")
        stream = StreamCoupling(trace.seed, torch.arange(len(joint.ids)), joint, torch.device(trace.model.device))
        for at, step in sampled:
            matrix[at] = stream.gumbels(step.index)
        return

    keys = torch.tensor([entries.key(entries.from_spelling(spelled)) for spelled in joint.ids])
    kind, noise = coupling_named(trace.settings.coupling), session.noise.of(trace, load)
    if not kind.has_memory:
        coupling = noise.onto(keys) if noise else kind(trace.seed, keys)
        for at, step in sampled:
            matrix[at] = -coupling.clocks(step.index).log()
        return

    model = session.noise.writer(trace, load)  # how far clocks have run depends on its probabilities
    own = noise.onto(model.columns.keys) if noise else kind(trace.seed, model.columns.keys)
    sampler, columns = Sampler(model.columns, trace.settings), positions(keys, model.columns.keys)
    idle, inside = own.onto(keys).clocks(0), columns < model.columns.width
    for at, logits in enumerate(scan_trace(model, trace)):
        if not trace.steps[at].forced:
            matrix[at] = -idle.masked_scatter(inside, own.clocks(0).cpu()[columns[inside]]).log()
            sampler.follow(logits, own, trace.steps[at])
