import dataclasses
import random

import pytest
import torch
import toys

import cftokens
from cftokens.engine.batcher import Batcher, Job
from cftokens.engine.drafts.lookup import Repeats
from cftokens.engine.generation import generate, generate_one
from cftokens.text.prompt import Prompt

PROMPTS = ["Tell me a story about the sea.", "Hi", "Once upon a time, once upon a time"]


def uneven(model, count=24, **options):
    """Requests that end after very different numbers of tokens."""
    arm = toys.arm(model, max_new_tokens=30, stop="e", **options)
    return [arm.request(Prompt.of(PROMPTS[seed % 3]), seed) for seed in range(count)]


def ids(pairs):
    return [trace.token_ids for _, trace in sorted(pairs, key=lambda pair: pair[0])]


def fullness(requests, size):
    """How many rows ran in each round while others waited."""
    batcher, counts = Batcher(size), []
    for request in requests:
        batcher.add(Job(request))
    while len(batcher.jobs) > len(batcher.started):
        batcher.start_waiting()
        counts.append(len(batcher.started))
        for job in batcher.step():
            batcher.retire(job)
    return counts[:-1]


@pytest.mark.parametrize(
    "options",
    [{}, {"coupling": "clock"}, {"coupling": "stream"}, {"draft": "lookup"}, {"draft": "b", "lookahead": 2}],
    ids=str,
)
def test_a_waiting_row_takes_a_finished_ones_place_and_keeps_its_tokens(model, folders, options):
    cftokens.build_vocab([model])
    requests = uneven(model, 12, **options | ({"draft": folders["b"]} if options.get("draft") == "b" else {}))
    assert set(fullness(requests, 3)) == {3}
    assert ids(generate(requests, 3)) == [generate_one(request).token_ids for request in requests]


@pytest.mark.parametrize("kind", ["t5", "lfm2"])
def test_a_model_that_takes_no_rows_runs_whole_batches(kind):
    counts = fullness(uneven(toys.tiny(kind), 9), 3)
    assert counts[0] == 3 and min(counts) < 3


def test_one_batch_holds_rows_that_differ_in_everything():
    pair = toys.tiny()
    model, ways = cftokens.load(pair), [{"temperature": 0}, {"temperature": 2, "top_k": 5}, {"top_p": 0.5, "stop": "a"}]
    requests = [
        toys.arm(model, max_new_tokens=12, **way).request(Prompt.of(PROMPTS[n]), n) for n, way in enumerate(ways)
    ]
    requests.append(dataclasses.replace(requests[1], forced=[(40, 0), (41, 0)], forced_length=2, start=7))
    alone = [generate_one(request).token_ids for request in requests]
    shapes = toys.passes(pair[0])
    assert ids(generate(requests, 4)) == alone and (4, 1) in shapes


def test_decoders_share_a_scheduler(model):
    ways = [{}, {"draft": "lookup"}, {"draft": "lookup", "accept": "rejection"}, {"decoder": "power", "mcmc_steps": 1}]
    requests = [toys.arm(model, max_new_tokens=9, **way).request(Prompt.of("Hi Hi Hi")) for way in ways * 2]
    assert ids(generate(requests, 5)) == [generate_one(request).token_ids for request in requests]


def test_a_cancelled_row_keeps_its_tokens_and_frees_its_place(model):
    arm, batcher = toys.arm(model, max_new_tokens=9), Batcher(1)
    jobs = [Job(arm.request(Prompt.of("Hi"), seed)) for seed in range(3)]
    for job in jobs:
        batcher.add(job)
    batcher.start_waiting()
    for _ in range(2):
        batcher.step()
    batcher.cancel(jobs[0])
    batcher.cancel(jobs[1])
    batcher.start_waiting()
    batcher.step()
    assert [len(job.row.tokens) for job in jobs[::2]] == [2, 1] and batcher.jobs == jobs[2:]


def test_a_long_prompt_is_read_in_chunks_and_pads_nobody():
    pair, prompts = toys.tiny(), ["#" * 1500, *(f"{n} Hi" for n in range(7))]
    masks = []
    pair[0].register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True)
    shapes = toys.passes(pair[0])
    traces = toys.batch(pair, prompts, range(8), max_new_tokens=4)
    assert max(rows * tokens for rows, tokens in shapes) <= 256
    assert all(mask is None or mask.shape[1] < 50 for mask in masks) and (7, 1) in shapes
    with torch.inference_mode():
        whole = pair[0](torch.tensor([traces[0].prompt_token_ids]), attention_mask=None).logits[0, -1]
    assert traces[0].steps[0].logprob == pytest.approx(
        float((whole / 0.7).log_softmax(0)[traces[0].token_ids[0]]), abs=1e-3
    )


def test_a_late_sample_starts_from_its_siblings_prompt():
    pair = toys.tiny()
    shapes = toys.passes(pair[0])
    traces = toys.batch(pair, [PROMPTS[0] * 5] * 12, range(12), batch_size=4, max_new_tokens=30, stop="e")
    assert sum(tokens > 1 for _, tokens in shapes) == 1 and len({len(trace.steps) for trace in traces}) > 3


def test_replay_of_a_run_takes_many_rows_a_pass():
    pair = toys.tiny()
    cftokens.run([f"{n} Hi" for n in range(40)], pair, output="r.jsonl", max_new_tokens=4)
    shapes = toys.passes(pair[0])
    assert cftokens.replay("r.jsonl", pair).agreement == 1 and len(shapes) < 8


def test_the_index_of_repeats_finds_the_longest_and_latest_match():
    chance, repeats = random.Random(0), Repeats([])
    for _ in range(400):
        repeats.extend([chance.randrange(2) if chance.random() < 0.98 else chance.randrange(99)])
        text = repeats.tokens
        ends = range(1, len(text))
        matches = [(n, end) for end in ends for n in range(1, min(end, 8) + 1) if text[end - n : end] == text[-n:]]
        assert repeats.longest_match() == max(matches, default=None)
