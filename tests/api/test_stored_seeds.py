"""What a seed means is stored in users' files. These values are those of release 2."""

import pytest
import stored_work

import cftokens
from cftokens.engine.conversation import turn_seed


def test_the_seeds_of_turns():
    assert [turn_seed(42, turn) for turn in range(3)] == [42, 2193609821644334, 7711993101496376]


@pytest.mark.parametrize(
    ("seed", "tokens"), [(1, [3, 1]), (2, [3, 4]), (3, [3, 2]), (4, [4]), (5, [3, 3, 3, 3, 3, 3, 1])]
)
def test_a_random_edit(seed, tokens):
    model = stored_work.judge_model()
    factual = cftokens.generate("a", model, seed=seed, max_new_tokens=8, temperature=0.4)
    edited = cftokens.counterfactual(factual, model, replace_token="random").counterfactual
    assert edited.token_ids[: edited.forced] == tokens
