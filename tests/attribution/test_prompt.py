"""`explain --of prompt`."""

import random
from pathlib import Path

import pytest
import torch
import toys

import cftokens
from cftokens.attribution import prompt_parts
from cftokens.attribution.prompt_results import ExplainedPart, PromptExplanation
from cftokens.report import prompt_explanation
from cftokens.text.prompt import Prompt

SENTENCES = ["Lyra met the captain.", "The ship was old!", "Was the storm near?"]
TEXT = " ".join(SENTENCES)
SHORT = {"max_new_tokens": 10}


def parts_of(prompt, most=64):
    prompt = Prompt.of(prompt)
    return [prompt_parts.text_of(prompt, part) for part in prompt_parts.group(prompt_parts.sentences_of(prompt), most)]


def less(sentence):
    return " ".join(one for one in SENTENCES if one != sentence)


@torch.no_grad()
def logprob(network, prompt_ids, tokens, temperature):
    logits = network(torch.tensor([prompt_ids + tokens[:-1]])).logits[0, -len(tokens) :]
    return float((logits.double() / temperature).log_softmax(1)[range(len(tokens)), tokens].sum())


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"coupling": "clock", "top_k": 3}, {"raw": True, "prefill": "Once"}]
)
def test_each_part_gets_what_taking_it_out_by_hand_gives(model, options):
    trace = cftokens.generate(TEXT, model, **SHORT, **options)
    explanation = cftokens.explain(trace, of="prompt", scorer="length")
    assert sorted(part.text for part in explanation.parts) == sorted(SENTENCES)
    drops = [part.logprob_drop for part in explanation.parts]
    assert drops == sorted(drops, reverse=True)
    network, temperature = toys.tiny()[0], trace.settings.temperature or 1
    whole = logprob(network, trace.prompt_token_ids, trace.token_ids, temperature)
    for part in explanation.parts:
        other = cftokens.counterfactual(trace, prompt=less(part.text)).counterfactual
        assert part.counterfactual_text == other.text
        assert part.effect == len(trace.reply) - len(other.reply)
        without = logprob(network, other.prompt_token_ids, trace.token_ids, temperature)
        assert part.logprob_drop == pytest.approx(whole - without, abs=1e-3)


@pytest.mark.parametrize("kind", ["mistral", "mamba", "t5"])
def test_other_architectures_write_their_own_counterfactuals(kind):
    pair = toys.tiny(kind)
    trace = cftokens.generate(TEXT, pair, **SHORT)
    for part in cftokens.explain(trace, of="prompt").parts:
        assert part.counterfactual_text == cftokens.counterfactual(trace, prompt=less(part.text)).counterfactual.text
        assert part.effect is None


def test_an_observed_or_edited_text_keeps_its_noise_and_its_edit(model):
    observed = cftokens.observe(TEXT, "Once upon a time", model, coupling="clock", **SHORT)
    edited = cftokens.counterfactual(observed, replace=("upon", "on")).counterfactual
    for trace in (observed, edited):
        for part in cftokens.explain(trace, of="prompt").parts:
            other = cftokens.counterfactual(trace, prompt=less(part.text)).counterfactual
            assert part.counterfactual_text == other.text


def test_the_parts_share_one_batch_and_each_prompt_is_read_once():
    network, tokenizer = toys.tiny()
    trace = cftokens.generate(" ".join(SENTENCES * 3), network, tokenizer, temperature=0.1, **SHORT)
    passes = toys.passes(network)
    cftokens.explain(trace, of="prompt")
    steps = [rows for rows, tokens in passes if tokens == 1]
    assert max(steps) == 9
    assert len(steps) <= 10
    assert sum(rows * tokens for rows, tokens in passes) < 9 * (len(trace.prompt_token_ids) + 20)


@pytest.mark.download
def test_the_passage_that_holds_the_answer_leads():
    passages = [
        "The ferry to Orsk leaves at noon.",
        "The museum's password is marigold.",
        "The bakery on Elm Street opened in 1962.",
    ]
    prompt = "\n".join(passages) + "\n\nWhat is the museum's password? Answer in one sentence."
    trace = cftokens.generate(prompt, "smol-135m", temperature=0, **SHORT)
    explanation = cftokens.explain(trace, of="prompt", scorer="contains", answer="marigold")
    assert explanation.score == 1
    top = explanation.parts[0]
    assert (top.text, top.effect) == (passages[1], 1)
    assert "marigold" not in top.counterfactual_text


@pytest.mark.parametrize("budget", [1, 7, 40, 100, 10_000])
def test_a_long_prompt_is_cut_into_fewer_parts_to_stay_within_the_budget(model, budget):
    trace = cftokens.generate(" ".join(SENTENCES * 4), model, **SHORT)
    explanation = cftokens.explain(trace, of="prompt", scorer="length", budget=budget)
    assert explanation.tokens <= budget
    assert len(explanation.parts) == {1: 1, 7: 2, 40: 4, 100: 10, 10_000: 12}[budget]
    in_order = sorted(explanation.parts, key=lambda part: part.part)
    assert " ".join(part.text for part in in_order) == trace.prompt.text
    assert all((part.effect is None) == part.cut_off == (budget < 10) for part in explanation.parts)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Ames paid $3.50, e.g. in coins.", "J. K. Roe left."],
        ['He said "Go."', "She went…", "Why?"],
        ["مرحبا بالعالم؟", "שלום עולם."],
    ],
)
def test_a_prompt_is_cut_where_sentences_end(sentences):
    assert parts_of(" ".join(sentences)) == sentences


def test_lines_are_parts_and_so_are_sentences_without_spaces():
    assert parts_of("Facts:\r\n1. It rains\r\n2. It pours") == ["Facts:", "1. It rains", "2. It pours"]
    assert parts_of("今日は雨です。傘は？") == ["今日は雨です。", "傘は？"]


def test_larger_parts_follow_messages_and_then_paragraphs():
    messages = [{"role": "system", "content": "A. B."}, {"role": "user", "content": "Cc. Dd. Ee.\n\nFf. Gg."}]
    assert parts_of(messages, 2) == ["A. B.", "Cc. Dd. Ee.\n\nFf. Gg."]
    assert parts_of(messages, 3) == ["A. B.", "Cc. Dd. Ee.", "Ff. Gg."]


def test_taking_any_part_out_removes_its_words_and_no_others():
    chance = random.Random(0)
    for _ in range(200):
        words = iter(f"w{number}" for number in range(100))
        gaps = [" ", " ", ". ", "? ", "\n", ".\n\n", "\t "]
        contents = ["".join(next(words) + chance.choice(gaps) for _ in range(chance.randint(0, 9))) for _ in range(3)]
        roles = ("system", "assistant", "user")
        prompt = Prompt.of([{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)])
        every = " ".join(contents).split()
        taken = []
        for part in prompt_parts.group(prompt_parts.sentences_of(prompt), chance.randint(1, 12)):
            own = prompt_parts.text_of(prompt, part).split()
            rest = prompt_parts.without(prompt, part, drops_empty=True)
            assert " ".join(one.content for one in rest.messages).split() == [one for one in every if one not in own]
            assert rest.messages[-1].role == "user"
            taken += own
        assert taken == every


def test_an_emptied_message_goes_unless_the_template_needs_it():
    strict = "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    strict += "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + toys.TEMPLATE
    turns = [("user", "Hi."), ("assistant", "Ho."), ("user", "Go on.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    emptied = [messages[0], {"role": "assistant", "content": ""}, messages[2]]
    for template, expected in ((toys.TEMPLATE, messages[::2]), (strict, emptied)):
        pair = toys.tiny(tokenizer=toys.byte_tokenizer(template))
        trace = cftokens.generate(messages, pair, **SHORT)
        (part,) = [part for part in cftokens.explain(trace, of="prompt").parts if part.message == 1]
        assert part.counterfactual_text == cftokens.counterfactual(trace, prompt=expected).counterfactual.text


def test_ctrl_c_keeps_the_drops(model):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(cftokens.Interrupted) as stopped:
        cftokens.explain(cftokens.generate(TEXT, model, **SHORT), of="prompt", progress=interrupt)
    texts = [part.counterfactual_text for part in stopped.value.result.parts]
    assert (len(texts), texts.count(None)) == (3, 2)


@pytest.mark.parametrize(
    ("first", "second_drop", "opening"),
    [
        ("Who won?", 5, "Apart from the question, the text depends most on “Ana won.”, without which it is 148 times"),
        ("Who won by 2.5 points?", 5, "Apart from the question, the text depends most on “Ana won.”"),
        ("Who won?", 0.2, "The text depends most on “Who won?”"),
        ("Ben lost. Who won?", 5, "The text depends most on “Ben lost. Who won?”"),
    ],
)
def test_the_lead_looks_past_the_question(first, second_drop, opening):
    parts = ExplainedPart(1, 0, first, 9), ExplainedPart(0, 0, "Ana won.", second_drop)
    assert prompt_explanation.answer(PromptExplanation(None, parts, 2, 0, None, 2)).startswith(opening)


def test_the_command_leads_with_the_part_that_matters_most(cli):
    cli("generate --model a --max-new-tokens 10 --temperature 0", TEXT)
    (found,) = cli("explain last --of prompt --json").json
    assert found["parts"][0].keys() >= {"text", "logprob_drop", "counterfactual_text"}
    shown = cli("explain last --of prompt --scorer length --html page.html").out
    assert "The score depends most on “" in shown.splitlines()[0]
    assert "Effect" in shown
    assert SENTENCES[1] in Path("page.html").read_text()
    refusals = {
        "": "Give a --scorer, or use --of prompt",
        "--of layers": "tokens or prompt",
        "--of prompt --answer 3": "Add a --scorer",
        "--of prompt --samples 3": "tries none",
        "--of prompt --scorer number": "needs the right answer",
        "--of prompt --model b": "did not write this trace",
    }
    for options, cause in refusals.items():
        assert cause in cli(f"explain last {options}", status=2).err
    cli("generate Hi --model a --raw --max-new-tokens 2")
    assert "nothing would be left" in cli("explain last --of prompt", status=2).err
