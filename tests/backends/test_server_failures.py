"""A server's failure is never a score, and its key goes nowhere else."""

import json
import random
import time
from itertools import count
from pathlib import Path

import pytest
from stand_ins import Raw, StandIn, completion, failure

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore")

KEY = "sk-secret-0123456789abcdef"
PROMPTS = [f"Say {number}." for number in range(40)]
QUICK = {"backend_options": {"retries": 1, "timeout": 0.2}}


def echo(body):
    return body["messages"][-1]["content"]


def hang(_):
    time.sleep(1)


FAULTS = {
    "rate limit": lambda _: failure(429),
    "status 503": lambda _: failure(503),
    "cannot be reached": lambda _: Raw(completion("wrong"), cut=5),
    "did not answer in time": hang,
    "no usable answer": lambda _: Raw("<html>Gateway</html>"),
    "ended in error": lambda _: completion("wrong", "error"),
    "length >= 1": lambda _: {"choices": []},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failure_is_tried_again_and_one_that_stays_ends_the_run_with_its_rows_kept(cause):
    numbers = count()
    with StandIn(lambda body: echo(body) if next(numbers) in (0, 2, 3) else FAULTS[cause](body)) as server:
        with pytest.raises(cftokens.Error, match=cause):
            cftokens.run(PROMPTS[:5], server.url, output="r.jsonl", batch_size=1, **QUICK)
        assert [trace.text for trace in cftokens.read_run("r.jsonl")] == PROMPTS[:3]
        server.reply = echo
        assert cftokens.run(PROMPTS[:5], server.url, output="r.jsonl").generated == 2


def test_no_row_is_lost_or_doubled_where_many_requests_fail():
    chance = random.Random(0)
    with StandIn(
        lambda body: failure(chance.choice([429, 500, 502])) if chance.random() < 0.2 else echo(body)
    ) as server:
        cftokens.run(PROMPTS, server.url, samples=3, output="r.jsonl")
    assert [trace.text for trace in cftokens.read_run("r.jsonl")] == [text for text in PROMPTS for _ in range(3)]


def test_it_waits_as_long_as_retry_after_says():
    times = []

    def reply(_):
        times.append(time.monotonic())
        return "Hi." if times[1:] else Raw({}, 429, {"retry-after": "1"})

    with StandIn(reply) as server:
        cftokens.generate("Hi", server.url)
    assert times[1] - times[0] >= 1


def test_a_missing_server_a_wrong_key_and_an_unknown_model_are_named(cli, monkeypatch):
    monkeypatch.setenv("MINE", KEY)
    with StandIn(lambda _: failure(401, f"Bad key {KEY[:12]}..."), models=("one", "two")) as server:
        assert "one of: one, two" in cli(f"generate Hi --model {server.url}", status=2).err
        assert "has no model 'three'" in cli(f"generate Hi --model {server.url}#three", status=2).err
        assert "needs a key" in cli(f"generate Hi --model {server.url}#one", status=2).err
        refusal = cli(f"generate Hi --model {server.url}#one --api-key-env {server.host}=MINE", status=2).err
        assert "refused its key" in refusal and KEY[:12] not in refusal
        assert len(server.bodies) == 2
    assert "cannot be reached" in cli(f"generate Hi --model {server.url}#two", status=1).err


def test_a_key_goes_to_its_own_host_alone_and_into_no_file(cli, monkeypatch):
    for name in ("MINE", "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"x-token: {KEY}")
    Path("p.txt").write_text("One\nTwo\n")
    with StandIn() as other, StandIn(lambda _: f"Your key is {KEY}.") as own:
        line = f"eval p.txt --models {own.url} {other.url} --scorer length --samples 1 --api-key-env {own.host}=MINE"
        shown = cli(f"{line} -o e --html page.html")
        own.reply = lambda _: Raw("", 307, {"location": f"{other.url}/chat/completions"})
        assert cftokens.generate("Hi", own.url, api_key_env={own.host: "MINE"}).text == "Hi."
        own.reply = lambda _: failure(400, f"Odd request with {KEY}")
        refusal = cli(f"generate Hi --model {own.url} --api-key-env {own.host}=MINE", status=2).err
    assert all(headers["authorization"] == f"Bearer {KEY}" and "x-token" not in headers for headers in own.headers)
    assert KEY not in json.dumps(other.headers) + shown.out + shown.err + refusal
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_openais_key_goes_to_the_host_of_its_base_url(monkeypatch):
    with StandIn() as server:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        cftokens.generate("Hi", server.url)
    assert server.headers[-1]["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    "options",
    [f"--models http://me:{KEY}@HOST/v1 a", f"--models a http://HOST/v1?key={KEY}"]
    + [
        f"--models a http://HOST/v1 --api-key-env {value}"
        for value in (KEY, f"HOST={KEY}", "HOST=sk_secret_0123456789")
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_and_not_quoted(cli, options):
    Path("p.txt").write_text("One\n")
    with StandIn() as server:
        refusal = cli(f"eval p.txt --scorer length -o e {options.replace('HOST', server.host)}", status=2).err
    assert "--api-key-env" in refusal and "0123456789" not in refusal
    assert not server.headers and not Path("e").exists()


def test_a_server_is_not_contacted_because_a_trace_names_it(cli):
    with StandIn() as first, StandIn(lambda _: "Bye.") as second:
        cftokens.generate("Hi", first.url).save("t.json")
        Path("t.json").write_text(Path("t.json").read_text().replace(first.url, f"{second.url}#model"))
        assert "--from" in cli("counterfactual --trace t.json --to-temperature 1", status=2).err
        assert not second.headers
        assert "Bye" in cli(f"counterfactual --trace t.json --to-temperature 1 --from {second.url}#model").out
