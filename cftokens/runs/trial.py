"""A forecast of the time that some rows of a run will take, from a few of them. Nothing is stored.

One batch is made to its end, to see how long the texts are. A batch slows down while a model warms up and as it
empties, so the speed comes from the first rounds of a second batch.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Any

from cftokens.backends.cores import sharing_cores
from cftokens.engine.batcher import Batcher, Job
from cftokens.engine.generation import generate
from cftokens.records.trace import Trace
from cftokens.runs.opening import PromptRun

_MOST_SECONDS = 30
_TIMED_ROUNDS = 8
#: A server's rows may cost money.
_ROWS_OF_A_SERVER = 4


@dataclass(frozen=True)
class Trial:
    #: The forecast for all the rows, with the loading of the model.
    seconds: float = 0
    load_seconds: float = 0
    rows: int = 0
    #: The rows that finished in time, by position.
    traces: dict[int, Trace] = field(default_factory=dict)


def try_rows(run: PromptRun, missing: list[int], batch_size: int) -> Trial:
    """`missing` are the positions to forecast for."""
    if not missing:
        return Trial()
    started = time.perf_counter()
    with run.checking():
        model = run.plan.arm().model
    load_seconds = time.perf_counter() - started

    if run.plan.is_on_server:
        return _try_server(run, missing, min(batch_size, _ROWS_OF_A_SERVER), load_seconds)
    is_power = run.plan.settings.decoder == "power"  # it makes one row at a time, and rewrites it until it ends
    batch_size = 1 if is_power else max(batch_size, model.own_loop_rows or 0)
    prompt_of = {position: position // run.plan.samples for position in missing}
    requests = dict(run.requests(_spread(prompt_of, batch_size)))
    jobs = {position: Job(request) for position, request in requests.items()}
    seconds = 0.0
    for round_seconds, _ in _rounds(list(jobs.values())):
        seconds += round_seconds
        if seconds > _MOST_SECONDS and not is_power and all(map(_tokens, jobs.values())):
            break

    lengths = [_tokens(job) if job.trace else _most_tokens(job) for job in jobs.values()]
    tokens_left = len(missing) * statistics.mean(lengths) - sum(map(_tokens, jobs.values()))
    if is_power:
        seconds *= len(missing)
    elif tokens_left:
        reading_seconds, token_seconds = _speed([Job(request) for request in requests.values()])
        tried_prompts = len({prompt_of[position] for position in jobs})
        prompts_left = len(set(prompt_of.values())) - tried_prompts
        seconds += prompts_left * reading_seconds / tried_prompts + tokens_left * token_seconds
    traces = {position: job.trace for position, job in jobs.items() if job.trace}
    return Trial(load_seconds + seconds, load_seconds, len(jobs), traces)


def _try_server(run: PromptRun, missing: list[int], rows: int, load_seconds: float) -> Trial:
    """How many requests it takes at once is not known, so the forecast is for as many as were tried."""
    prompt_of = {position: position // run.plan.samples for position in missing}
    requests: list[tuple[int, Any]] = list(run.requests(_spread(prompt_of, rows)))
    started = time.perf_counter()
    made = generate([request for _, request in requests], rows)
    traces = {requests[number][0]: trace for number, trace in made}
    seconds = (time.perf_counter() - started) * len(missing) / len(traces)
    return Trial(load_seconds + seconds, load_seconds, len(traces), traces)


def _spread(prompt_of: dict[int, int], count: int) -> list[int]:
    """Positions of as many different prompts as possible. They are drawn at random, since a file may be sorted."""
    by_prompt = defaultdict(list)
    for position, prompt in prompt_of.items():
        by_prompt[prompt].append(position)
    chosen = random.Random(0).sample(list(by_prompt.values()), min(count, len(by_prompt)))
    in_turn = chain.from_iterable(zip_longest(*chosen))
    return list(islice((position for position in in_turn if position is not None), count))


def _speed(jobs: list[Job]) -> tuple[float, float]:
    """The seconds that reading these prompts takes, and the seconds that one token takes in a full batch."""
    reading_seconds = 0.0
    token_seconds = []
    is_reading = True
    for seconds, tokens in _rounds(jobs):
        if is_reading:
            reading_seconds += seconds
            is_reading = not all(map(_tokens, jobs))
        elif tokens > 0:
            token_seconds.append(seconds / tokens)
        running = sum(job.trace is None for job in jobs)
        if len(token_seconds) == _TIMED_ROUNDS or (token_seconds and 2 * running < len(jobs)):
            break
    return reading_seconds, statistics.median(token_seconds or [0])


def _rounds(jobs: list[Job]) -> Iterator[tuple[float, int]]:
    """Run the jobs as one batch, and give each round's seconds and tokens."""
    batcher = Batcher(len(jobs))
    for job in jobs:
        batcher.add(job)
    with sharing_cores():
        while batcher.jobs:
            started = time.perf_counter()
            batcher.start_waiting()
            before = sum(map(_tokens, jobs))
            for job in batcher.step():
                batcher.retire(job)
            yield time.perf_counter() - started, sum(map(_tokens, jobs)) - before


def _tokens(job: Job) -> int:
    """How many it has written so far, in all its turns."""
    earlier = job.request.earlier
    is_between_turns = earlier and job.row.prompt_ids != job.request.prompt_ids
    return sum(len(turn.steps) for turn in earlier) + (0 if is_between_turns else len(job.row.steps))


def _most_tokens(job: Job) -> int:
    request = job.request
    limit = min(request.limit, request.arm.model.room(request.prompt_ids))
    return sum(len(turn.steps) for turn in request.earlier) + limit * (1 + len(request.later))
