"""The four promises under a constraint."""

import json
import math
import re

import pytest
import toys

import cftokens
from cftokens.base.errors import InputError
from cftokens.records.trace import Trace
from cftokens.text.constraints import json_rule, literal, marker
from cftokens.text.prompt import Prompt

#: `ab` has two spellings, and `a` has two ids.
TOKENS = [*toys.CHAIN_TOKENS, "ab"]
PIECES = ["", "", "a", "a", "b", "ab"]
REPLIES = ["ab", "abb", "ba"]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [7, 31]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def is_allowed(text, token):
    if not PIECES[token]:
        return text in REPLIES
    return any(reply.startswith(text + PIECES[token]) for reply in REPLIES)


def masked_distribution(network, temperature=1.0, top_k=0, presence_penalty=0.0):
    """Every token sequence with its probability, when each step is masked. llguidance has no part in it."""
    found = {}

    def grow(tokens, mass):
        if tokens and not PIECES[tokens[-1]]:
            found[tuple(tokens)] = mass
            return
        text = "".join(PIECES[token] for token in tokens)
        logits = network.table.weight[tokens[-1] if tokens else TOKENS.index("b")].double().clone()
        logits[list(set(tokens))] -= presence_penalty
        logits[[token for token in range(len(TOKENS)) if not is_allowed(text, token)]] = -math.inf
        if top_k:
            logits[logits < logits.topk(top_k).values[-1]] = -math.inf
        for token, chance in enumerate((logits / temperature).softmax(0).tolist()):
            if chance:
                grow([*tokens, token], mass * chance)

    grow([], 1.0)
    return found


@pytest.fixture(scope="module")
def chain():
    return toys.chain(tokens=TOKENS)


@pytest.mark.parametrize(
    ("sampling", "how"),
    [
        ({}, {"one_of": REPLIES}),
        ({}, {"pattern": "abb?|ba", "coupling": "clock"}),
        ({"temperature": 0.6, "top_k": 3, "presence_penalty": 1.0}, {"one_of": REPLIES}),
        ({}, {"one_of": REPLIES, "draft": "other", "accept": "rejection", "lookahead": 2}),
    ],
)
def test_texts_follow_the_masked_distribution(chain, sampling, how):
    if "draft" in how:
        how = how | {"draft": toys.chain(seed=1, tokens=TOKENS)}
    samples = toys.sampled(chain, 600, **{"temperature": 1.0} | sampling | how)
    exact = masked_distribution(chain[0], **sampling)
    assert toys.fit(samples, exact) > 0.001
    if sampling:
        return

    # Two wrong ones: only the usual spelling of a text, and the free distribution conditioned on a valid text.
    one_spelling = {tokens: chance for tokens, chance in exact.items() if tokens[0] > 3}
    free = toys.enumerated(chain, 4, lambda logits: logits.softmax(0))
    for wrong in (one_spelling, {tokens: free[tokens] for tokens in exact}):
        total = sum(wrong.values())
        assert toys.fit(samples, {tokens: chance / total for tokens, chance in wrong.items()}) < 1e-6


def test_a_step_says_what_the_constraint_left_and_what_it_overruled(chain):
    seeds = range(40)
    free = toys.batch(chain, ["b"] * 40, seeds, temperature=1.0, max_new_tokens=5)
    constrained = toys.batch(chain, ["b"] * 40, seeds, temperature=1.0, one_of=REPLIES)
    overruled_steps = set()
    for before, after in zip(free, constrained, strict=True):
        for at, step in enumerate(after.steps):
            p = chain[0].table.weight[after.token_ids[at - 1] if at else 4].double().softmax(0)
            text = after.text[: after.offsets[at]]
            assert step.allowed == pytest.approx(sum(float(p[i]) for i in range(6) if is_allowed(text, i)), rel=1e-5)
        at = next((at for at, step in enumerate(after.steps) if step.overruled), None)
        overruled_steps.add(at)
        assert after.token_ids[:at] == before.token_ids[:at]
        if at is not None:
            assert after.steps[at].overruled.token_id == before.token_ids[at]
            assert not is_allowed(after.text[: after.offsets[at]], before.token_ids[at])
    assert {0, 1, 2} <= overruled_steps
    assert "allowed" not in free[0].to_dict()["steps"][0]


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_a_text_is_the_same_in_a_batch_with_a_draft_in_a_replay_and_in_a_counterfactual(model, folders, coupling):
    options = {"schema": PERSON, "coupling": coupling, "seed": 3, "repetition_penalty": 1.2, "max_new_tokens": 200}
    trace = cftokens.generate("Hi", model, **options)
    assert list(json.loads(trace.text)) == ["name", "age"]
    assert trace.finish_reason == "stop"
    assert "incomplete" not in trace.stats

    assert toys.batch(model, ["Tell me", "Hi"], [1, 3], **options)[1].token_ids == trace.token_ids
    for draft in ("lookup", folders["c"]):
        drafted = cftokens.generate("Hi", model, draft=draft, lookahead=3, **options)
        assert drafted.token_ids == trace.token_ids
        assert [step.allowed for step in drafted.steps] == pytest.approx([step.allowed for step in trace.steps], 1e-3)
    trace.save("trace.json")
    assert Trace.load("trace.json").settings == trace.settings
    assert cftokens.replay("trace.json").agreement == 1
    assert cftokens.counterfactual("trace.json").counterfactual.token_ids == trace.token_ids


def test_a_counterfactual_adds_replaces_and_removes_a_constraint(model):
    free = cftokens.generate("Hi", model, max_new_tokens=12)
    digits = cftokens.counterfactual(free, pattern=r"\d{3}").counterfactual
    assert re.fullmatch(r"\d{3}", digits.text)
    word = cftokens.counterfactual(digits, one_of=["the sea", 'é/"<marker:61>']).counterfactual
    assert word.settings.pattern is None
    again = cftokens.counterfactual(digits, pattern="").counterfactual
    assert (again.token_ids, again.settings) == (free.token_ids, free.settings)


def test_a_grammar_holds_markers_that_are_special_tokens_or_text(model):
    grammar = f"call: {marker('<|turn|>')} {json_rule({'enum': [1, 2]})} {literal('!')} {marker('</call>')}"
    trace = cftokens.generate("Hi", model, grammar=grammar)
    assert model.table.shown(trace.token_ids) in ("<|turn|>1!</call></s>", "<|turn|>2!</call></s>")
    trace.save("trace.json")
    assert cftokens.replay("trace.json").agreement == 1


HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("markers", "turn_opens_with", "allowed", "forbidden"),
    [
        (["<think>", "</think>"], "", ["yes", "<think>no {</think>\n\nyes"], ["no", "<think>yes", "</think>yes"]),
        (["<think>", "</think>"], "<think>\n\n</think>\n\n", ["yes"], ["<think>a</think>yes"]),
        (["<|channel>", "<channel|>"], "", ["yes", "<|channel>thought\nno<channel|>yes"], ["<|channel>yes"]),
        (
            HARMONY,
            "",
            [f"{FINAL}yes", f"<|channel|>analysis<|message|>no<|end|><|start|>assistant{FINAL}yes"],
            ["yes", f"{FINAL}no", "<|channel|>analysis<|message|>yes"],
        ),
    ],
)
def test_each_family_may_think_before_its_constrained_reply(markers, turn_opens_with, allowed, forbidden):
    tokenizer = toys.byte_tokenizer(toys.TEMPLATE.replace("assistant\n", f"assistant\n{turn_opens_with}"))
    tokenizer.add_tokens(markers, special_tokens=True)
    arm = toys.arm(toys.tiny(tokenizer=tokenizer), one_of=["yes"])
    request = arm.request(Prompt.of("Hi"))

    def tokens(text):
        return tokenizer.encode(text + "</s>", add_special_tokens=False)

    for text in allowed:
        request.check_allowed(tokens(text), text)
    for text in forbidden:
        with pytest.raises(InputError, match="does not fit `one_of`"):
            request.check_allowed(tokens(text), text)


def test_greedy_decoding_and_an_encoder_decoder_keep_to_a_constraint(model):
    for writer, temperature in ((model, 0), (toys.tiny("t5"), 0.7)):
        trace = cftokens.generate("Hi", writer, pattern="[0-9]{3}", temperature=temperature)
        assert re.fullmatch("[0-9]{3}", trace.text)
        assert any(step.overruled for step in trace.steps)
        assert 0 < trace.steps[0].allowed < 1


def test_a_reply_that_the_vocabulary_cannot_spell_is_reported(chain):
    trace = cftokens.generate("b", chain, one_of=["abc"])
    assert (trace.text, trace.stats["incomplete"]) == ("ab", True)
