import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import toys

import cftokens
from cftokens.engine.batcher import Listener
from cftokens.engine.generation import generate_one
from cftokens.engine.worker import Engine
from cftokens.text.prompt import Prompt


def requests_of(model, count, **options):
    arm = toys.arm(model, **{"max_new_tokens": 12} | options)
    return [arm.request(Prompt.of(f"Tell me {seed} stories."), seed) for seed in range(count)]


def submit(engine, request):
    """The job, with the pieces of its text so far in `pieces`."""
    pieces = []
    job = engine.submit(request, Listener(pieces.append))
    job.pieces = pieces
    return job


def streamed_text(job):
    job.future.result()
    return "".join(job.pieces)


def submit_together(engine, requests):
    """The worker is held up meanwhile, so that all start in one step."""
    gate = threading.Event()
    engine.call(gate.wait)
    jobs = [submit(engine, request) for request in requests]
    gate.set()
    return jobs


def test_requests_from_many_threads_get_the_texts_that_they_get_alone(model):
    requests = requests_of(model, 16, stop="e")
    alone = [generate_one(request).text for request in requests]
    with Engine(4) as engine, ThreadPoolExecutor(8) as threads:
        streamed = list(threads.map(lambda request: streamed_text(submit(engine, request)), requests))
    assert streamed == alone


def test_requests_share_a_batch():
    pair = toys.tiny()
    requests, shapes = requests_of(pair, 5), toys.passes(pair[0])
    with Engine(8) as engine:
        assert all(job.future.result().steps for job in submit_together(engine, requests))
    assert (5, 1) in shapes


def test_a_cancelled_request_frees_its_place(model):
    (endless,), (short,) = requests_of(model, 1, max_new_tokens=2000, temperature=0), requests_of(model, 1)
    with Engine(1) as engine:
        has_written = threading.Event()
        first, second = engine.submit(endless, Listener(lambda _: has_written.set())), engine.submit(short)
        has_written.wait()
        engine.cancel(first)
        assert second.future.result().token_ids == generate_one(short).token_ids
        with pytest.raises(CancelledError):
            first.future.result()


def test_an_error_ends_only_its_own_request_and_no_text_is_streamed_twice():
    pair = toys.tiny()
    requests = requests_of(pair, 7)
    alone = [generate_one(request) for request in requests]
    others = {token for trace in alone[1:] for token in trace.token_ids + trace.prompt_token_ids}
    poison = next(token for token in alone[0].token_ids[3:-1] if token not in others)

    def fail(_, inputs):
        if poison in inputs[0]:
            raise RuntimeError("poison")

    pair[0].get_input_embeddings().register_forward_pre_hook(fail)
    with Engine(8) as engine:
        bad, *good = submit_together(engine, requests)
        assert [streamed_text(job) for job in good] == [trace.text for trace in alone[1:]]
        with pytest.raises(RuntimeError, match="poison"):
            bad.future.result()
        assert engine.submit(requests[1]).future.result().text == alone[1].text


def test_a_closed_engine_takes_nothing(model):
    engine = Engine(1)
    assert engine.call(threading.current_thread).result() is not threading.current_thread()
    engine.close()
    with pytest.raises(cftokens.Error, match="closed"):
        engine.submit(*requests_of(model, 1))
