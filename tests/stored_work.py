"""Jobs that leave files behind. Releases ran them into fixtures/format-1/work and /programs, and tests resume them."""

from pathlib import Path

import programs
import torch
import toys

import cftokens

SHORT = {"max_new_tokens": 6, "samples": 2}


def fixture_model(scale=1):
    """Its weights are exact numbers, so it is the same model with any release of torch."""
    logits = torch.tensor([[-2.5, -3, 0.5, -0.25, 0], [-3, -2.5, 0, 0.25, 1]]).repeat(3, 1)[:5]
    return toys.chain(logits=scale * logits)


def judge_model():
    return toys.chain(tokens=["</s>", "A", "B", "a", "b"], logits=torch.eye(5))


def count_a(text, record):
    return text.count("a")


def conversations(folder):
    prompts = [{"id": "x", "turns": ["a", "b"]}, {"id": "y", "turns": ["ab", "a", "b"]}]
    return cftokens.run(prompts, fixture_model(), output=f"{folder}/turns.jsonl", **SHORT)


def edited_run(folder):
    source, output = f"{folder}/turns.jsonl", f"{folder}/edited.jsonl"
    return cftokens.counterfactual(source, fixture_model(0.5), output=output, replace=("b", "a"), top_k=3)


def judged_study(folder, judge):
    prompts = [{"prompt": "a", "answer": "b", "topic": "one"}, {"prompt": "ab", "answer": 3, "topic": "two"}]
    models = {"sharp": fixture_model(), "flat": fixture_model(0.1)}
    judging = {"scorer": count_a, "judge_model": judge}
    return cftokens.evaluate(prompts, models, output=f"{folder}/judged", **judging, **SHORT | {"samples": 6})


def program_in(folder):
    """The command and its file are part of what is stored, so they must be the same on every machine."""
    path = Path(folder, "agent.txt")
    if not path.exists():
        programs.program(
            """
            first = ask(PROMPT, temperature=1)
            print(first, ask([user(PROMPT), {"role": "assistant", "content": first}, user("b")]))
            """,
            path,
        )
    return ["python3", "-S", "old/agent.txt"]


def recorded_episode(folder):
    return cftokens.record("a", fixture_model(), program=program_in(folder), system="b")


def study_of_episodes(folder):
    models = {"sharp": fixture_model(), "flat": fixture_model(0.5)}
    job = {"program": program_in(folder), "scorer": "length", "output": f"{folder}/study"}
    return cftokens.evaluate(["a", "ab"], models, **job, **SHORT)


def constrained_trace():
    return cftokens.generate("a", fixture_model(), pattern="(ab)+", max_new_tokens=6)
