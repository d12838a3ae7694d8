"""Lets the makers' CUDA wheel of vLLM run on a CPU, with nothing compiled. It is for tests, and slow.

The scheduler, the model runner and the samplers are vLLM's own, with their Triton kernels in Triton's interpreter. Only
attention and one NUMA call are replaced. Import this first, and pass OPTIONS. As a script, it is the command:

    python tests/engines/vllm_on_cpu.py run prompts.jsonl --model smol-135m:vllm -o run.jsonl
"""

import json
import os
import sys

for name, value in {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCHDYNAMO_DISABLE": "1",
}.items():
    os.environ.setdefault(name, value)

import torch
from triton.runtime import interpreter as _i
from vllm.v1.attention.backends.cpu_attn import ops
from vllm.v1.engine import core
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401


def store(key, value, key_cache, value_cache, slots, *_, **__):
    size, used = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for new, cache in ((key, key_cache), (value, value_cache)):
        values = new[used].to(torch.float8_e4m3fn).view(torch.uint8) if cache.dtype == torch.uint8 else new[used]
        cache[slots[used] // size, :, slots[used] % size] = values


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for row, (a, b, n) in enumerate(zip(starts, starts[1:], seq_lens.tolist(), strict=False)):
        blocks = block_table[row, : -(-n // size)].long()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for cache in (key_cache, value_cache))
        if k.dtype == torch.uint8:  # an fp8 cache
            k, v = (stored.view(torch.float8_e4m3fn).to(query.dtype) for stored in (k, v))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None

# Here all engines live in one process and share its process groups, so one that ends must leave those alone.
core.cleanup_dist_env_and_memory = lambda *_, **__: None

# Triton's interpreter makes `bool argument & mask` an integer mask, and then refuses it. The n-gram drafter does that.
_load, _store, _bool = (
    _i.InterpreterBuilder.create_masked_load,
    _i.InterpreterBuilder.create_masked_store,
    lambda m: _i.TensorHandle(m.data.astype(bool), m.dtype),
)
_i.InterpreterBuilder.create_masked_load = lambda self, p, mask, *a: _load(self, p, _bool(mask), *a)
_i.InterpreterBuilder.create_masked_store = lambda self, p, value, mask, *a: _store(self, p, value, _bool(mask), *a)

OPTIONS = {
    "worker_cls": "vllm_on_cpu.Worker",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
FLAGS = [f"--backend-option={key}={json.dumps(value)}" for key, value in OPTIONS.items()]

if __name__ == "__main__":
    from cftokens.cli import main

    sys.modules["vllm_on_cpu"] = sys.modules[__name__]
    main([*sys.argv[1:], *FLAGS])
