"""What every backend must do. Subclass `Conformance` with the fixtures `model` and `reference`.

`reference(prompt_ids, tokens)` gives [len(tokens) + 1, width]: the logits after the prompt and after each token,
computed plainly and with no cache.
"""

import random

import pytest
import torch
import toys

import cftokens
from cftokens.backends.protocol import Text
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.text.prompt import Prompt

PROMPTS = ["Tell me a story about the sea.", "Hi", "Tell me a story about the sea.", "Once upon a time"]


class Conformance:
    tolerance = 2e-3
    turns = 24

    def close(self, logits, expected):
        return logits.shape == expected.shape and torch.allclose(logits, expected, atol=self.tolerance)

    def test_tokens_are_bytes(self, model):
        text = " Lyra met 🦜 at the café.".encode()
        assert model.table.join(model.table.spell(text)) == text
        assert b"Once upon" in model.table.join(model.encode(Prompt.of("Once upon")))
        assert model.table.stop_ids and model.columns.width >= len(model.table.entries)

    @torch.inference_mode()
    def test_rows_may_join_grow_roll_back_and_leave(self, model, reference):
        chance, batch = random.Random(0), model.batch()
        prompts = [model.encode(Prompt.of(prompt)) for prompt in PROMPTS]
        texts = {row: Text(prompts[row % 4], []) for row in range(5)}
        for turn in range(self.turns):
            wanted = batch.logits(texts).split([text.last for text in texts.values()])
            for (row, text), logits in zip(texts.items(), wanted, strict=True):
                assert self.close(logits, reference(text.prompt, text.tokens)[-text.last :]), (turn, row)
            for row, text in texts.items():
                cut, more = (chance.randint(0, 7), chance.randint(0, 9)) if turn % 3 == 1 else (0, 1)
                tokens = text.tokens[: max(len(text.tokens) - cut, 0)] + chance.choices(range(3, 300), k=more)
                texts[row] = Text(text.prompt, tokens, min(chance.randint(1, 3), len(tokens) + 1) if cut else 1)
            if turn % 3 == 2:
                del texts[chance.choice(list(texts))]
            if turn % 4 == 1:
                texts[100 + turn] = Text(chance.choice(prompts), [])

    @pytest.mark.parametrize("stepwise", [False, True])
    @torch.inference_mode()
    def test_teacher_forcing_gives_every_rows_logits_in_order(self, model, reference, stepwise):
        chance, prompts = random.Random(1), [model.encode(Prompt.of(prompt)) for prompt in PROMPTS * 2]
        texts = [(prompt, chance.choices(range(3, 300), k=chance.randint(1, 9))) for prompt in prompts]
        blocks = list(teacher_force(model, texts, stepwise))
        for number, (prompt, tokens) in enumerate(texts):
            logits = torch.cat([block for row, block in blocks if row == number])
            assert self.close(logits, reference(prompt, tokens[:-1])), number

    def test_a_row_among_others_is_the_row_alone(self, model):
        options = {"max_new_tokens": 20, "stop": "e"}
        together = toys.batch(model, PROMPTS, range(4), batch_size=3, **options)
        alone = [cftokens.generate(prompt, model, seed=seed, **options) for seed, prompt in enumerate(PROMPTS)]
        assert [trace.token_ids for trace in together] == [trace.token_ids for trace in alone]
        assert cftokens.replay(together[0], model).agreement == 1

    @torch.inference_mode()
    def test_a_model_that_says_it_keeps_its_bits_does(self, model):
        model, texts = model.invariant(), [(model.encode(Prompt.of(prompt)), [*range(30, 40)]) for prompt in PROMPTS]
        alone = torch.cat([block for _, block in teacher_force(model, texts[:1], stepwise=True)])
        together = torch.cat([block for row, block in teacher_force(model, texts) if row == 0])
        assert torch.equal(alone, together) if model.batch_invariant else self.close(alone, together)
