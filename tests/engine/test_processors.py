import random

import torch
import toys
import transformers

import cftokens
from cftokens.engine.generation import generate_one
from cftokens.engine.processors.base import Stretch, process
from cftokens.engine.processors.batch import processors_for
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt


def test_penalties_follow_a_text_that_grows_and_rolls_back(model):
    chance, prompt, tokens = random.Random(0), [3, 4, 4], []
    processors = processors_for(model, Settings(repetition_penalty=1.3, presence_penalty=0.4), prompt, None)
    reference = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for _ in range(100):
        tokens = tokens[: chance.randint(max(len(tokens) - 4, 0), len(tokens))] + chance.choices(range(12), k=3)
        lengths = range(len(tokens) - chance.randrange(3), len(tokens) + 1)
        logits = torch.randn(len(lengths), model.columns.width)
        found = process(logits, [Stretch(processors, tokens, lengths)], model.columns)
        for place, length in enumerate(lengths):
            expected = reference(torch.tensor([prompt + tokens[:length]]), logits[place][None].clone())[0]
            expected[list(set(tokens[:length]))] -= 0.4
            assert torch.equal(found[place], expected)


def test_arms_with_different_penalties_share_a_batch():
    pair = toys.tiny()
    model, ways = cftokens.load(pair), [{}, {"repetition_penalty": 2}, {"presence_penalty": 2}]
    requests = [toys.arm(model, max_new_tokens=30, temperature=0.3, **way).request(Prompt.of("Hi")) for way in ways]
    alone = [generate_one(request).token_ids for request in requests]
    shapes = toys.passes(pair[0])
    assert [trace.token_ids for trace in toys.in_order(requests)] == alone
    assert (3, 1) in shapes and alone[0] != alone[1]
