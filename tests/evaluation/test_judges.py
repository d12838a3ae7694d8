"""What judges are shown, and what follows from their verdicts."""

import pytest
import torch
import toys

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore")

THINKS = ("<think>", "</think>")


class Reader(toys.Chain):
    """A judge that prefers the answer which holds its favourite word, and otherwise leans to A."""

    def __init__(self, tokenizer, favourite):
        super().__init__(torch.zeros(len(tokenizer), len(tokenizer)), [tokenizer.eos_token_id])
        self.tokenizer = tokenizer
        self.favourite = favourite
        self.questions = set()

    def forward(self, input_ids, position_ids=None, **_):
        output = super().forward(input_ids)
        for row, ids in enumerate(input_ids):
            question = self.tokenizer.decode(ids)
            self.questions.add(question)
            a, _, b = question.partition("[Answer A]")[2].partition("[Answer B]")
            letters = self.tokenizer.convert_tokens_to_ids(["A", "B"])
            output.logits[row, :, letters] = torch.tensor([11.0 + (self.favourite in a), 10 + (self.favourite in b)])
        return output


def reader(favourite="", template=toys.TEMPLATE):
    tokenizer = toys.byte_tokenizer(template)
    return Reader(tokenizer, favourite), tokenizer


def judged(arms, prompts=("Name a harbour.",), **options):
    return cftokens.evaluate(list(prompts), arms, **{"samples": 1, "no_cross": True, "output": "e"} | options)


def test_the_arm_that_the_judge_prefers_wins_in_either_place_and_ranks_first():
    """The loser writes more, and the judge says A more often than B whichever order it is shown."""
    arms = {"long": toys.scripted("Mallaig, by far."), "oban": toys.scripted("Oban."), "wick": toys.scripted("Wick.")}
    result = judged(arms, [f"Harbour {number}?" for number in range(12)], judge_model=reader("Oban"))
    assert [(pair.judge.win, pair.judge.tie, pair.judge.loss) for pair in result.pairs] == [
        (1, 0, 0),
        (0, 1, 0),
        (0, 0, 1),
    ]
    assert [(model.rank, model.win_rate) for model in result.models] == [(2, 0.25), (1, 1), (2, 0.25)]
    assert result.ranked_by == "judge" and result.pairs[2].most_different[0].winner == "oban"


@pytest.mark.parametrize("special", [(), THINKS])
def test_judges_read_every_turn_with_its_prefill_and_without_its_thinking(special):
    ports = ("Oban.", "Wick.")
    arms = [
        toys.scripted("Hm.", "</think>", port, special=special, template=toys.TEMPLATE + "<think>") for port in ports
    ]
    prompts = [{"turns": ["A harbour?", "Another?"]}]
    judge = reader()
    judged(arms, prompts, judge_model=judge)
    assert any(
        "[Answer A]\nOban.\n\nUser: Another?\n\nAssistant: Oban.\n\n[Answer B]" in one for one in judge[0].questions
    )
    assert not any("Hm." in one for one in judge[0].questions)

    records = []
    judged(arms, prompts, judge=lambda a, b, record: records.append(record) or 0)
    assert records[0]["replies"] == ["Oban.\n\nOban.", "Wick.\n\nWick."]

    judged([toys.scripted("Oban.")], prefill="Try ", to_prefill="Shun ", judge_model=judge, output="prefilled")
    assert any("[Answer A]\nTry Oban.\n\n[Answer B]\nShun Oban." in one for one in judge[0].questions)


def test_a_rubric_reaches_the_judge_and_has_verdicts_of_its_own():
    arms = [toys.scripted("Oban."), toys.scripted("Wick.")]
    judge = reader()
    for rubric, asks in (("Prefer {the} north.", 2), ("Prefer {the} north.", 0), ("Prefer the west.", 2)):
        judge[0].questions.clear()
        judged(arms, judge_model=judge, rubric=rubric)
        assert sum(f"[Rubric]\n{rubric}\n" in one for one in judge[0].questions) == asks


@pytest.mark.parametrize("options", [{"scorer": "length"}, {"judge": max}, {"judge_model": "absent", "rubric": " "}])
def test_a_rubric_needs_words_and_a_judge_model(options):
    with pytest.raises(cftokens.InputError, match="`rubric`"):
        judged(["absent", "absent"], **{"rubric": "Brevity."} | options)


def test_a_judge_whose_template_opens_a_thought_has_it_closed():
    judge = reader(template=toys.TEMPLATE + "<think>")
    judged([toys.scripted("Oban."), toys.scripted("Wick.")], judge_model=judge)
    asked = [one for one in judge[0].questions if "[Answer A]" in one]
    assert asked and all(one.endswith("<think></think>\n\n") for one in asked)


def test_a_judge_model_sees_the_system_prompt_of_a_record():
    judge = reader()
    prompts = [{"system": "Answer in Gaelic.", "prompt": "Name a harbour."}]
    judged([toys.scripted("Oban."), toys.scripted("Wick.")], prompts, judge_model=judge)
    assert any("Answer in Gaelic." in question for question in judge[0].questions)
