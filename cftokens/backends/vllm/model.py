"""vLLM's engine behind the protocol. It owns its loop: requests go in, and steps come out."""

import contextlib
import gc
import itertools
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import orjson
import torch
import vllm
from vllm.sampling_params import RequestOutputKind

from cftokens.backends.protocol import Batch, LoopRequest, Model, OwnLoop, Texts, Tokens
from cftokens.backends.transformers.loading import Checkpoint
from cftokens.backends.transformers.network import rope_of
from cftokens.backends.vllm import options
from cftokens.backends.vllm.processor import OWN_REQUEST, PREFIX, SETTINGS
from cftokens.base.errors import Error, InputError, Note, brief, warn
from cftokens.base.option import check_names
from cftokens.options.names import VLLM, LoadOptions
from cftokens.records.trace import ModelInfo, Step
from cftokens.sampling.device_race import Entrant
from cftokens.sampling.logit_columns import LogitColumns

_POSITIONS_AT_ONCE = 32
#: vLLM reserves memory at start-up for so many log-probabilities of every prompt token. We ask for none of those.
_LOGPROBS_AT_START = 20


class VllmModel(Model):
    has_encoder, takes_rows, rolls_back, batch_invariant = False, True, False, False

    def __init__(self, checkpoint: Checkpoint, load: LoadOptions) -> None:
        name = checkpoint.name
        arguments = _arguments(checkpoint, load)
        self.table = checkpoint.table()
        self._engine = _Engine(arguments)
        config = self._engine.config.model_config
        self.context, self.own_loop_rows = config.max_model_len, 2 * self._engine.config.scheduler_config.max_num_seqs
        self.reserved_share = self._engine.config.cache_config.gpu_memory_utilization
        self.size = 12 * config.get_total_num_hidden_layers() * config.get_hidden_size() ** 2  # about
        self.columns = LogitColumns(self.table, config.get_vocab_size(), torch.device("cpu"))
        dtype = str(config.dtype).removeprefix("torch.")
        # An 8-bit cache turns a last-bit difference between two batches into a visible one.
        self.keeps_tokens = (dtype == "float32" and not name.kv_cache) or bool(vllm.envs.VLLM_BATCH_INVARIANT)
        if _stored_dtype(checkpoint) == "bfloat16" and arguments["dtype"] == "auto" and dtype != "bfloat16":
            warn(f"This device has no bfloat16, so vLLM runs {name.label} in {dtype}.", Note)
        has_longrope = rope_of(checkpoint.config().get_text_config()).get("rope_type") == "longrope"
        self.info = ModelInfo(
            label=name.label,
            name=name.name,
            revision=checkpoint.revision,
            dtype=dtype,
            quantization=config.quantization,
            int8_threshold=None,
            device=self._engine.config.device_config.device_type,
            vocabulary=self.table.fingerprint,
            arithmetic="stock",
            backend=VLLM,
            backend_options=options.recorded(load.backend_options or {}, has_longrope),
            kv_cache=name.kv_cache,
        )

    def batch(self) -> Batch:
        return _Logits(self._engine, self.columns)

    def own_loop(self) -> OwnLoop:
        return _Requests(self._engine, self.columns)

    def invariant(self) -> Self:
        return self


def _arguments(checkpoint: Checkpoint, load: LoadOptions) -> dict[str, Any]:
    name = checkpoint.name
    given = dict(load.backend_options or {})
    ours = {
        "model": name.name,
        "tokenizer": name.name,
        "revision": checkpoint.source.get("revision"),
        "tokenizer_revision": checkpoint.source.get("revision"),
        "trust_remote_code": load.trust_remote_code,
        "logits_processors": ["cftokens.backends.vllm.processor:Processor"],
        "logprobs_mode": "processed_logits",
        "max_logprobs": _LOGPROBS_AT_START,
        "generation_config": "vllm",
    }
    if name.kv_cache:
        ours["kv_cache_dtype"] = "fp8"
    for key in given.keys() & ours.keys():
        raise InputError(f"--backend-option cannot set {key}, which cftokens sets. Drop it.")
    check_names(given, list(vllm.EngineArgs.__dataclass_fields__))
    stored = _stored_dtype(checkpoint)
    # `auto` keeps bf16 where the GPU has it. On an older one, such as a T4, it takes fp16 if the model can bear that.
    dtype = name.dtype or given.get("dtype") or ("auto" if stored == "bfloat16" else stored)
    usual = {
        "download_dir": load.cache_dir and str(load.cache_dir),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    return usual | given | ours | {"dtype": dtype}


def _stored_dtype(checkpoint: Checkpoint) -> str:
    config = checkpoint.config()
    stored = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None) or "auto"
    return str(stored).removeprefix("torch.")


class _Engine:
    """Several callers may have requests under way, so each one's outputs wait until it asks."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        # An engine that shuts down takes vLLM's process groups with it. A dead one must not do so during this start.
        gc.collect()
        if arguments["dtype"] in ("float32", "float", torch.float32):
            os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or Triton's attention rounds its inputs to TF32
        with _explaining("start"), contextlib.redirect_stdout(sys.stderr):
            self._engine = vllm.LLM(**arguments).llm_engine
        weakref.finalize(self, self._engine.engine_core.shutdown)
        self.config, self._ids = self._engine.vllm_config, map(str, itertools.count())
        # From here on, the limit serves only to check requests. `_Logits` asks for all logits of a few positions.
        self.config.model_config.max_logprobs = -1
        self._has_failed = False
        self.outputs: dict[str, list[Any]] = {}
        #: Requests that nobody waits for any more. A finaliser may add to it at any time.
        self.abandoned: list[str] = []

    def add(self, prompt: Tokens, **sampling: Any) -> str:
        id, fixed = next(self._ids), {"temperature": 0, "detokenize": False, "ignore_eos": True, "flat_logprobs": True}
        with _explaining("take a request"):
            parameters = vllm.SamplingParams(output_kind=RequestOutputKind.DELTA, **fixed, **sampling)
            self._engine.add_request(id, {"prompt_token_ids": prompt}, parameters)
        self.outputs[id] = []
        return id

    def step(self) -> None:
        gone = [self.abandoned.pop() for _ in range(len(self.abandoned))]
        with _explaining("go on"):
            if gone := [id for id in gone if self.outputs.pop(id, None) is not None]:
                self._engine.abort_request(gone)
            if self._has_failed or not self._engine.has_unfinished_requests():
                raise Error("vLLM has failed, or dropped a request. Start again, with VLLM_LOGGING_LEVEL=INFO.")
            try:
                outputs = self._engine.step()
            except Exception:
                self._has_failed = True  # it would wait for ever for the rows of that step
                raise
        for output in outputs:
            self.outputs.get(output.request_id, []).append(output.outputs[0])


class _Requests:
    def __init__(self, engine: _Engine, columns: LogitColumns) -> None:
        self._engine, self._columns = engine, columns
        self._open: dict[Any, tuple[str, Entrant]] = {}
        self._counts: dict[Any, int] = defaultdict(int)
        weakref.finalize(self, lambda open: engine.abandoned.extend(id for id, _ in open.values()), self._open)

    def steps(self, requests: Mapping[Any, LoopRequest]) -> Iterator[tuple[Any, Step]]:
        for key in self._open.keys() - requests.keys():
            self._engine.abandoned.append(self._open.pop(key)[0])
            self._counts.pop(key, None)
        self._open |= {key: self._added(request) for key, request in requests.items() if key not in self._open}
        if not any(self._engine.outputs[id] for id, _ in self._open.values()):
            self._engine.step()
        for key, (id, entrant) in self._open.items():
            outputs, self._engine.outputs[id] = self._engine.outputs[id], []
            for token, top in (pair for one in outputs for pair in zip(one.token_ids, one.logprobs or (), strict=True)):
                self._counts[key] += 1
                logits = {rival: found.logprob for rival, found in top.items()}
                yield key, entrant.step(self._counts[key] - 1, token, logits, self._columns)

    def _added(self, request: LoopRequest) -> tuple[str, Entrant]:
        settings = replace(request.settings, seed=request.seed)
        own: dict[str, Any] = {"forced": list(request.forced), "start": request.start, "audits": request.audits}
        id = self._engine.add(
            request.prompt,
            max_tokens=request.limit,
            stop_token_ids=[] if request.forced else sorted(self._columns.table.stop_ids),
            logprobs=min(request.rivals + 1, self._columns.width),
            repetition_penalty=settings.repetition_penalty,
            presence_penalty=settings.presence_penalty,
            extra_args={PREFIX + name: getattr(settings, name) for name in SETTINGS} | {OWN_REQUEST: orjson.dumps(own)},
        )
        return id, Entrant(settings, **own)


class _Logits:
    """All logits, by a request for each position. That is slow, and only judges, `explain` and edits need a few."""

    def __init__(self, engine: _Engine, columns: LogitColumns) -> None:
        self._engine, self._columns = engine, columns

    def logits(self, texts: Texts) -> torch.Tensor:
        return torch.cat([block for _, block in self.read(texts)])

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        engine = self._engine
        rows = (
            (key, text.prompt + text.tokens[:length])
            for key, text in texts.items()
            for length in range(len(text.tokens) - text.last + 1, len(text.tokens) + 1)
        )
        while some := list(itertools.islice(rows, _POSITIONS_AT_ONCE)):
            ids = [engine.add(tokens, max_tokens=1, logprobs=-1) for _, tokens in some]
            while not all(engine.outputs[id] for id in ids):
                engine.step()
            for (key, _), id in zip(some, ids, strict=True):
                found, logits = engine.outputs.pop(id)[0].logprobs, torch.empty(1, self._columns.width)
                logits[0, list(found.token_ids)] = torch.tensor(list(found.logprobs))
                yield key, logits.index_fill_(1, self._columns.unused_ids, -torch.inf)


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # it raises anything at all
        raise Error(f"vLLM cannot {what}: {brief(error)}. Set VLLM_LOGGING_LEVEL=INFO to see more.") from error
