"""What a release promises, as JSON. At a release, `python tests/releases.py FOLDER` stores it as a fixture."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import programs
import torch
import toys
import typer

import cftokens
from cftokens.cli import app
from cftokens.server.api.routes import routes

PROMPTS = ["Tell me a story about the sea.", "Hi", "Once upon a time, once upon a time"]


def names():
    """Every command, flag, public Python name and route of the API."""
    commands = typer.main.get_command(app).commands
    flags = {flag for command in commands.values() for option in command.params for flag in option.opts}
    return {
        *(f"cftokens {name}" for name in commands),
        *(flag for flag in flags if flag.startswith("--")),
        *cftokens.__all__,
        *(route.path for route in routes.routes),
    }


def names_in_docs(root):
    text = "".join(page.read_text(encoding="utf-8") for page in [root / "README.md", *root.glob("docs/*.md")])
    return sorted(name for name in names() if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))


def fields(data, path=""):
    """The path of every field in some JSON."""
    if isinstance(data, dict):
        return {found for key, value in data.items() for found in {f"{path}.{key}"} | fields(value, f"{path}.{key}")}
    return {found for item in data for found in fields(item, path + "[]")} if isinstance(data, list) else set()


def json_fields():
    a, b, short = toys.chain(0), toys.chain(1), {"max_new_tokens": 12, "temperature": 1}
    trace = cftokens.generate("b", a, seed=5, **short)
    job = {"samples": 4, **short}
    results = {
        "generate": trace,
        "speculative": cftokens.generate("b", a, draft=b, lookahead=2, seed=5, **short),
        "power": cftokens.generate("b", a, decoder="power", max_new_tokens=6),
        "counterfactual": cftokens.counterfactual(cftokens.observe("b", "abab", a), b, replace=("b", "a")),
        "replay": cftokens.replay(trace, b),
        "run": cftokens.run(["a", "b"], a, output="a.jsonl", **job),
        "compare": cftokens.compare("a.jsonl", "a.jsonl"),
        "eval": cftokens.evaluate(["a", "b"], [a, b], scorer="length", judge=lambda *_: 1, output="e", **job),
    }
    agent = ["python3", *programs.program("print(ask('b', temperature=1))")[1:]]  # a path would show in the fields
    episode = cftokens.record("b", a, program=agent)
    gated = {"scorer": "regex:a", "max_drop": 0.9, "sequential": True, "metric": "pass@2", "by": "topic"}
    results |= {
        "constrained": cftokens.generate("b", a, pattern="(ab)+", seed=5, **short),
        "explain": cftokens.explain(trace, scorer="length"),
        "explain a prompt": cftokens.explain(cftokens.generate("a. b.", a, **short), of="prompt", scorer="length"),
        "locate": cftokens.locate(["Hi"], toys.tiny(), toys.perturbed(), max_new_tokens=3),
        "dry run": cftokens.run(["a"], a, output="dry.jsonl", dry_run=True, **job),
        "gated eval": cftokens.evaluate([{"prompt": "a", "topic": "x"}], [a, b], output="g", **gated, **job),
        "record": episode,
        "episode counterfactual": cftokens.counterfactual(episode, b, program=agent),
        "explain an episode": cftokens.explain(episode, program=agent, scorer="length", samples=2),
    }
    data = {name: result.to_dict() for name, result in results.items()}
    data["row"], data["build-vocab"] = next(cftokens.read_run("a.jsonl")).to_dict(), cftokens.build_vocab([a])
    return {name: sorted(fields(value)) for name, value in data.items()}


def fixed_model(kind, seed=0):
    """Its weights come from NumPy's frozen generator, so it is the same model with any release of torch."""
    network, tokenizer = toys.tiny(kind, toys.piece_tokenizer())
    chance = np.random.RandomState(seed)
    for _, weight in sorted(network.named_parameters()):
        if weight.dim() > 1:
            weight.data = torch.from_numpy(chance.normal(0, 0.15, weight.shape)).float()
    return network, tokenizer


def tokens(kind):
    """The token ids that each way of generating gives."""
    model, other = (toys.saved(fixed_model(kind, seed), f"{kind}-{seed}") for seed in (0, 1))
    cftokens.build_vocab([model], vocab_dir=f"{kind}-vocab")
    ways = {
        "step": {},
        "greedy": {"temperature": 0},
        "filters": {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "stop": "e"},
        "penalties": {"repetition_penalty": 1.3, "presence_penalty": 0.5},
        "pattern": {"pattern": "[a-z ]+"},
        "clock": {"coupling": "clock"},
        "stream": {"coupling": "stream", "vocab_dir": f"{kind}-vocab"},
        "rejection": {"draft": other, "accept": "rejection", "lookahead": 2},
        "rejection by itself": {"draft": model, "accept": "rejection"},
        "rejection by lookup": {"draft": "lookup", "accept": "rejection", "top_k": 2, "max_new_tokens": 60},
        "power": {"decoder": "power", "block_size": 6, "mcmc_steps": 2, "max_new_tokens": 12},
    }
    found, short = {}, {"max_new_tokens": 20, "device": "cpu"}
    for name, options in ways.items():
        cftokens.run(PROMPTS, model, output=f"{kind} {name}.jsonl", samples=2, batch_size=4, **short | options)
        found[name] = [trace.token_ids for trace in cftokens.read_run(f"{kind} {name}.jsonl")]
    for coupling in ("step", "clock"):
        observed = cftokens.observe("Hi", "Lyra met the captain", model, coupling=coupling, **short)
        changes = ({"model": other}, {"replace": ("met", "told")}, {"replace": ("Lyra", "Maeve"), "hold_until": "the"})
        made = [cftokens.counterfactual(observed, device="cpu", **change) for change in changes]
        found[f"hindsight {coupling}"] = [comparison.counterfactual.token_ids for comparison in made]
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True)
    os.chdir(tempfile.mkdtemp())
    parts = {"names": names_in_docs(Path(__file__).resolve().parents[1]), "fields": json_fields()}
    parts["tokens"] = {kind: tokens(kind) for kind in ("llama", "gpt2", "t5")}
    for name, part in parts.items():
        (folder / f"{name}.json").write_text(json.dumps(part) + "\n")
