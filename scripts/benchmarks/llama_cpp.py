"""llama.cpp in f32 on a model of SmolLM2-135M's shapes. It needs `llama-bench` on the path, and `pip install gguf`."""

import importlib.util
import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cftokens
from benchmarks.timing import STORY, length, ours, rates

TOKENS = 64


def compare(repeats: int) -> None:
    if not (shutil.which("llama-bench") and importlib.util.find_spec("gguf")):
        print("skipped: it needs llama-bench and the gguf package")
        return
    model, theirs, ourselves = cftokens.load("smol-135m", device="cpu"), [], []
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "model.gguf"), model.network.config)
        command = [
            "llama-bench",
            "-m",
            path,
            "-p",
            "0",
            "-n",
            TOKENS,
            "-r",
            1,
            "-t",
            torch.get_num_threads(),
            "-o",
            "json",
        ]
        for _ in range(repeats):
            done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
            theirs.append(json.loads(done.stdout)[0]["avg_ts"])
            ourselves.append(rates({"": lambda: length(ours(model, [STORY], TOKENS))}, 1)[""])
    base, rate = statistics.median(theirs), statistics.median(ourselves)
    print(f"| llama.cpp, f32, no prompt or sampling | {base:.1f} tokens/s |")
    print(f"| cftokens | {rate:.1f} tokens/s | {rate / base:.2f}x |")


def _write(path: Path, config: Any) -> None:
    import gguf

    width, inner = config.hidden_size, config.intermediate_size
    keys = width // config.num_attention_heads * config.num_key_value_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    block = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    block |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    block |= {"attn_norm": (width,), "ffn_norm": (width,)}
    shapes = {f"blk.{n}.{name}": shape for n in range(config.num_hidden_layers) for name, shape in block.items()}
    chance = np.random.default_rng(0)
    for name, shape in {"token_embd": (config.vocab_size, width), "output_norm": (width,), **shapes}.items():
        writer.add_tensor(f"{name}.weight", chance.standard_normal(shape, dtype=np.float32) / 20)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
