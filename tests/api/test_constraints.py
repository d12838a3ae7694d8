"""Constraints together with everything else: edits, observed texts, runs, evaluations, thinking, and bad input."""

import http.server
import json
import math
import random
import re
import threading
from pathlib import Path

import pydantic
import pytest
import torch
import toys
from page_checks import check_page, open_report

import cftokens
from cftokens.base.errors import InputError, Notice
from cftokens.engine.session import session

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")
WORDS = r"(the|sea|ship)( (the|sea|ship)){5}"


class Sailor(pydantic.BaseModel, extra="forbid"):
    is_captain: bool
    name: str = pydantic.Field(max_length=4)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(type(session.pool), "get", lambda *_, **__: pytest.fail("a model was loaded"))


def test_a_schema_may_be_a_class_a_dict_a_file_or_json(model):
    schema = Sailor.model_json_schema()
    Path("sailor.json").write_text(json.dumps(schema, indent=2), encoding="utf-8-sig")
    forms = (Sailor, schema, "sailor.json", Path("sailor.json"), json.dumps(schema))
    traces = [cftokens.generate("Hi", model, schema=form) for form in forms]
    assert len({(trace.text, trace.settings) for trace in traces}) == 1
    Sailor.model_validate_json(traces[0].reply)


@pytest.mark.parametrize("name", ["a", "c"])
def test_any_texts_can_be_the_choices(folders, name):
    """`c` strips a first space, and spells rare characters in bytes."""
    chance = random.Random(0)
    pieces = ["a", " ", "the", '"', "\\", "/", "\n", "é", "🌊", "</s>", "<marker:61>", "|", ".*"]
    for _ in range(6):
        texts = ["".join(chance.choices(pieces, k=chance.randint(0, 3))) for _ in range(3)]
        for how in ({"one_of": texts}, {"pattern": "|".join(map(re.escape, texts))}):
            for trace in toys.batch(folders[name], ["Hi"] * 4, range(4), **how):
                assert (trace.reply in texts, trace.finish_reason) == (True, "stop"), (how, trace)


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_an_edit_stays_inside_the_constraint(model, coupling):
    trace = cftokens.generate("Hi", model, pattern=WORDS, coupling=coupling)
    first = trace.text.split()[0]
    other = "sea" if first == "ship" else "ship"
    for edit in ({"replace": (first, other)}, {"replace_token": "random"}):
        edited = cftokens.counterfactual(trace, **edit).counterfactual
        assert re.fullmatch(WORDS, edited.text)
        assert edited.token_ids != trace.token_ids
        assert cftokens.replay(edited).agreement == 1
    with pytest.raises(InputError, match=r"does not fit `pattern`.*`pattern=''`"):
        cftokens.counterfactual(trace, replace=(first, "storm"))


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_an_observed_text_is_written_again_under_its_constraint(model, coupling):
    text = "sea ship the sea the ship"
    observed = cftokens.observe("Hi", text, model, pattern=WORDS, coupling=coupling, complete=True)
    assert cftokens.counterfactual(observed).counterfactual.text == text
    assert cftokens.replay(observed).agreement == 1
    with pytest.raises(InputError, match=r"observed text does not fit `pattern`, which forbids ' storm' at step"):
        cftokens.observe("Hi", "sea storm", model, pattern=WORDS)


def test_explain_tries_only_tokens_that_are_allowed(model):
    trace = cftokens.generate("Hi", model, pattern=r"[a-c]{2}")
    explanation = cftokens.explain(trace, scorer="exact", answer=trace.text)
    tried = [step.rival_text for step in explanation.steps if step.rival_text is not None]
    assert len(tried) == 2
    assert all(re.fullmatch(r"[a-c]{2}", text) for text in tried)


def test_every_turn_of_a_chat_is_constrained_until_a_counterfactual_replaces_that(model):
    chat = cftokens.Chat(model, one_of=["yes", "no"])
    assert {chat.send("Hi").reply, chat.send("And?").reply} <= {"yes", "no"}
    assert all(trace.reply.isdecimal() for trace in chat.counterfactual(pattern="[0-9]").traces)


@pytest.mark.parametrize("is_special", [True, False])
def test_the_constraint_begins_after_a_thought(is_special):
    tokenizer = toys.byte_tokenizer(toys.TEMPLATE.replace("assistant\n", "assistant\n<think>"))
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=is_special)
    network, _ = toys.tiny(tokenizer=tokenizer)
    closer = tokenizer.convert_tokens_to_ids("</think>")

    def favour_closer(module, inputs, logits):
        logits[..., closer] += 4

    network.lm_head.register_forward_hook(favour_closer)
    traces = toys.batch((network, tokenizer), ["Hi"] * 6, range(6), one_of=["yes", "no"], max_new_tokens=80)
    finished = [trace for trace in traces if trace.finish_reason == "stop"]
    assert any(trace.reasoning for trace in finished)
    assert {trace.reply for trace in finished} <= {"yes", "no"}
    in_thought = cftokens.generate("Hi", network, tokenizer, one_of=["yes"], max_new_tokens=1)
    assert in_thought.stats["incomplete"]


def test_the_constraint_begins_after_a_prefill(model):
    assert cftokens.generate("Hi", model, prefill="Answer: ", one_of=["yes"]).reply == "yes"
    with pytest.warns(Notice, match="begins after the `prefill`"):
        cftokens.generate("Hi", model, prefill='{"is_captain":', schema=Sailor, max_new_tokens=1)


def test_a_run_resumes_only_under_its_own_schema_and_has_a_counterfactual(model):
    Path("s.json").write_text('{"enum": [1, 2]}')
    cftokens.run(["Hi", "Ho"], model, output="run.jsonl", schema="s.json")
    assert cftokens.run(["Hi", "Ho"], model, output="run.jsonl", schema="s.json", samples=2).generated == 2
    assert cftokens.replay("run.jsonl").agreement == 1
    cftokens.counterfactual("run.jsonl", output="other.jsonl", one_of=["yes", "no"])
    assert {json.loads(line)["reply"] for line in Path("other.jsonl").read_text().splitlines()} <= {"yes", "no"}

    Path("s.json").write_text('{"enum": [1, 3]}')
    with pytest.raises(InputError, match=r"Cannot resume run\.jsonl: it was made with another `schema`\."):
        cftokens.run(["Hi", "Ho"], model, output="run.jsonl", schema="s.json")


def test_an_evaluation_names_the_constrained_arm_and_counts_invalid_texts_as_cut_off(model):
    options = {"scorer": "regex:^\\{", "samples": 2, "max_new_tokens": 8, "stop": "_"}
    result = cftokens.evaluate(["Hi", "Ho"], {"a": model}, to_schema=Sailor, output="study", **options)
    free, constrained = result.models
    assert (constrained.name, constrained.mean, constrained.truncated) == ("a, schema Sailor", 1, 1)
    assert constrained.changes == ("constraint none → a JSON schema",)
    assert result.pairs[0].difference == 1 - free.mean
    assert "KL divergence" not in cftokens.to_html(result)


def test_cross_scoring_finds_the_exact_cost_of_a_constraint_and_its_kl():
    """The free arm writes texts that the constrained one cannot, which a careless KL would not allow for."""
    chain = toys.chain(tokens=["</s>", "<end>", "a", "b"])
    p = chain[0].table.weight[3].double().softmax(0)
    allowed = float(p[2] + p[3])
    options = {"temperature": 1.0, "max_new_tokens": 1, "samples": 100, "scorer": "regex:a", "batch_size": 256}
    arms = {"masked": {"model": chain, "pattern": "[ab]"}, "free": {"model": chain}}
    (pair,) = cftokens.evaluate(["b"] * 4, arms=arms, output="study", **options).pairs
    assert pair.cross.difference == pytest.approx(float(p[2] - p[2] / allowed), abs=0.03)
    assert pair.kl == pytest.approx(-math.log(allowed), rel=1e-3)


def test_a_counterfactual_leads_with_the_step_that_the_constraint_overruled(cli, page):
    logits = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 30], [0, 0, 30, 0.0]])  # it writes abab...
    chain = toys.chain(tokens=["</s>", "<end>", "a", "b"], logits=logits)
    comparison = cftokens.counterfactual(cftokens.generate("b", chain, max_new_tokens=6), one_of=["abb"])
    lead = "The constraint overruled the model at step 2, where “a” became “b”."

    comparison.factual.save("free.json")
    comparison.counterfactual.save("constrained.json")
    shown = cli("compare free.json constrained.json").out
    assert shown.startswith(lead)
    assert "allowed there had <0.1% of the model's probability" in shown
    assert re.search("“a” +ruled out by the constraint", shown)

    open_report(page, comparison)
    check_page(page)
    assert page.locator(".lead").inner_text() == lead
    assert "ruled out by the constraint" in page.locator(".pair .second").inner_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "llguidance says: .*uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "llguidance says: .*minimum"),
        ({"schema": {"name": "string"}}, 'no "type"'),
        ({"schema": {"name": "x", "schema": {"type": "object"}}}, 'only the part under "schema"'),
        ({"schema": '{"type": '}, "not valid JSON"),
        ({"schema": "missing.json"}, r"missing\.json"),
        ({"schema": Sailor(is_captain=True, name="Lyra").model_dump()}, 'no "type"'),
        ({"schema": 3}, "must be a dict"),
        ({"schema": '{"items": ' * 70 + "{}" + "}" * 70}, "more than 64 levels"),
        ({"schema": {"const": "x" * 10**6}}, "limit is 1,000,000"),
        ({"pattern": "(a"}, "llguidance says: .*unclosed group"),
        ({"pattern": "a(?=b)"}, "llguidance says: .*look-around"),
        ({"pattern": "a" * 100_001}, "limit is 100,000"),
        ({"one_of": list(map(str, range(10_001)))}, "up to 10,000 texts"),
        ({"one_of": ["a", 1]}, "`one_of`"),
        ({"one_of": ["a"], "pattern": "a"}, "Give one of them"),
        ({"pattern": "a", "decoder": "power"}, "cannot go with `decoder='power'`"),
    ],
)
def test_a_bad_constraint_is_refused_before_a_model_loads(folders, no_loading, options, message):
    with pytest.raises(InputError, match=message):
        cftokens.generate("Hi", folders["a"], **options)
    second_arm = {f"to_{name}": value for name, value in options.items()}
    with pytest.raises(InputError, match=message):
        cftokens.evaluate(["Hi"], [folders["a"]], scorer="length", output="study", **second_arm)


@pytest.mark.parametrize(
    "command",
    [
        "generate Hi --model a:vllm --pattern x",
        "counterfactual Hi --from a --to a:vllm --to-pattern x",
        "counterfactual Hi --from a:vllm --to-pattern x",
    ],
)
def test_vllm_is_refused_before_it_loads(cli, no_loading, command):
    assert "cannot do constrained replies" in cli(command, status=2).err


def test_a_reference_is_never_fetched(folders, no_loading):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)

    Path("other.json").write_text('{"type": "integer"}')
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for address in (
            f"http://127.0.0.1:{server.server_port}/s",
            Path("other.json").resolve().as_uri(),
            "other.json",
        ):
            with pytest.raises(InputError, match="never fetched"):
                cftokens.generate("Hi", folders["a"], schema={"$ref": address})
        server.shutdown()
    assert not asked


@pytest.mark.parametrize("command", ["generate Hi --model a --schema", "counterfactual Hi --from a --to-schema"])
def test_a_schemas_file_is_not_overwritten(cli, command):
    Path("s.json").write_text('{"type": "null"}')
    assert "would destroy an input" in cli(f"{command} s.json -o s.json", status=2).err
