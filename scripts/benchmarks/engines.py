"""llama.cpp and vLLM. `gguf` needs llama-cpp-python, and files in the folder that GGUF_DIR names."""

import functools
import os
from pathlib import Path

import torch

import cftokens
from benchmarks.shapes import random_llama
from benchmarks.timing import STORY, length, ours, rates, report
from cftokens.options.settings import Settings
from cftokens.sampling.device_race import DeviceRace, Entrant
from cftokens.text.prompt import Prompt

TOKENS = 128


def gguf(repeats: int) -> None:
    paths = sorted(Path(os.environ.get("GGUF_DIR", ".")).glob("*.gguf"))
    for path in paths:
        _against_llama_cpp(str(path), repeats)
    if not paths:
        print("skipped: GGUF_DIR holds no file")


def _against_llama_cpp(path: str, repeats: int) -> None:
    import llama_cpp

    model, threads = cftokens.load(path), torch.get_num_threads()
    own = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
    ids = model.encode(Prompt.of(STORY))

    def theirs() -> int:
        own.reset()
        return len(list(zip(range(TOKENS), own.generate(ids, temp=0.7), strict=False)))

    print(f"{Path(path).name}: {model.together()} rows in a pass keep their bits")
    rivals = {"llama.cpp": theirs, "cftokens": lambda: length(ours(model, [STORY], TOKENS))}
    report(rivals | {"cftokens, 8 rows": lambda: length(ours(model, [STORY] * 8, TOKENS // 4))}, repeats)
    print(_one_pass(model, own, ids))


def _one_pass(model: object, own: object, ids: list[int]) -> str:
    """What cross-scoring would get wrong, if it read a text in one pass and not as it was written."""
    import llama_cpp

    whole, gaps = llama_cpp.Llama(own.model_path, logits_all=True, n_threads=own.n_threads, verbose=False), []
    for trace in ours(model, [STORY] * 32, 64):
        whole.reset()
        whole.eval(ids + trace.token_ids)
        logprobs = (torch.tensor(whole.eval_logits)[len(ids) - 1 : -1].double() / 0.7).log_softmax(-1)
        gaps.append(sum(float(row[s.token_id]) - s.logprob for row, s in zip(logprobs, trace.steps, strict=True)))
    found = torch.tensor(gaps)
    return (
        f"one pass moves the log-probability of 64 tokens by {found.mean():+.2f}, with a deviation of {found.std():.2f}"
    )


@torch.inference_mode()
def vllm_processor(repeats: int) -> None:
    """Against the exponential race in torch operators. vLLM's own sampler is a Triton kernel, which needs a GPU."""
    columns = cftokens.load(random_llama("tiny")).columns
    logits, slots = 3 * torch.randn(64, columns.width, device=columns.device), torch.arange(64, device=columns.device)

    def theirs() -> int:
        p = logits.div(0.7).softmax(-1)
        return len(p.div_(torch.empty_like(p).exponential_()).argmax(-1).tolist())

    def raced(race: DeviceRace) -> int:
        return len(race.apply(logits.clone(), slots, slots, dict(enumerate(range(64)))).argmax(-1).tolist())

    rivals = {"torch sampler": theirs}
    for name, reports in (("the processor", False), ("with a trace's record", True)):
        race = DeviceRace(columns, 64)
        for slot in range(64):
            race.enter(slot, Entrant(Settings(seed=slot), reports=reports))
        rivals[name] = functools.partial(raced, race)
    found = rates(rivals, 5 * repeats)
    for name, rate in found.items():
        print(f"| {name} | {64_000 / rate:.0f} ms a step | {found['torch sampler'] / rate:.2f}x the time |")
