"""A cache that is kept from one batch to the next changes no token."""

import random

import pytest
import toys

from cftokens.engine.kept_cache import keeping_last_batch
from cftokens.text.prompt import Prompt


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2", "t5"])
def test_batches_of_prompts_that_grow_shrink_and_branch(kind):
    pair = toys.tiny(kind)
    fresh, keeping = toys.arm(pair, max_new_tokens=4), toys.arm(pair, max_new_tokens=4)
    keeping.model = keeping_last_batch(keeping.model)
    chance = random.Random(0)
    words = toys.CORPUS[0].split()
    for seed in range(8):
        texts = [
            " ".join([*words[: chance.randrange(12)], chance.choice(words)]) for _ in range(chance.choice([1, 1, 3]))
        ]
        kept, alone = (
            toys.in_order([arm.request(Prompt.of(text), seed) for text in texts]) for arm in (keeping, fresh)
        )
        assert [trace.token_ids for trace in kept] == [trace.token_ids for trace in alone]
