"""Random-weight models of Llama's shapes, which need no download."""

import tempfile
from typing import Any

import tokenizers
import torch
import transformers

import cftokens
from benchmarks.timing import length, ours, report, theirs

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2),
    "16 narrow layers": (64, 128, 16, 4, 2),
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8),
    "Llama-3.1-8B": (4096, 14336, 32, 32, 8),
}


def random_llama(shape: str, vocabulary: int = 128_256) -> tuple[Any, Any]:
    """A model that never stops, and a tokenizer whose words are numbers."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocabulary)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(vocab_size=vocabulary, eos_token_id=None, pad_token_id=0, **sizes)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return network, transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def llamas(repeats: int) -> None:
    """Without a GPU only the tiny shape runs, to show that the section works."""
    for shape in ["Llama-3.2-1B", "Llama-3.1-8B"] if torch.cuda.is_available() else ["tiny"]:
        _compare(shape, repeats)


def _compare(shape: str, repeats: int) -> None:
    network, tokenizer = random_llama(shape)
    with tempfile.TemporaryDirectory() as folder:  # only a model that is loaded by name gets the default arithmetic
        for part in (network, tokenizer):
            part.save_pretrained(folder)
        model = cftokens.load(folder)
    all_prompts = [" ".join(str(row + at) for at in range(64)) for row in range(32)]
    for rows in (1, 32):
        prompts = all_prompts[:rows]
        ours(model, prompts, 2)  # Triton compiles a kernel on its first use
        rivals = {
            f"{shape}, batch {rows}, generate": lambda rows=rows: theirs(network, list(range(1, 65)), 64, rows),
            f"{shape}, batch {rows}, cftokens": lambda prompts=prompts: length(ours(model, prompts, 64)),
        }
        report(rivals, repeats)
    together = {trace.seed: trace.token_ids for trace in ours(model, all_prompts, 64)}
    alone = [ours(model, [all_prompts[row]], 64, seed=seed)[0] for row, seed in enumerate(sorted(together))]
    differing = sum(trace.token_ids != together[trace.seed] for trace in alone)
    print(f"{shape}, {model.info.arithmetic}: {differing} of {len(alone)} texts differ between batch 1 and batch 32.")
