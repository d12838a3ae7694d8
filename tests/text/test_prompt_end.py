"""A prompt that ends in the middle of what is usually one token."""

import warnings

import pytest
import toys

import cftokens

CODE = 'def add(a, b):\n    """The sum."""'


@pytest.fixture(scope="module")
def coder():
    """As in SmolLM2's tokenizer, a line break shares a token with the indentation after it."""
    tokenizer = toys.byte_tokenizer()
    tokenizer.add_tokens(["\n   "])
    return toys.tiny(tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("prompt", "options", "said"),
    [
        (CODE + "\n", {"raw": True}, "A raw prompt ends in a line break"),
        ("def add(a, b):\n", {"raw": True}, "A raw prompt ends in a line break"),
        ("Lyra met ", {"raw": True}, "A raw prompt ends in a space"),
        ("Hi", {"prefill": "Lyra met "}, "`prefill` ends in a space"),
        (CODE, {"raw": True}, ""),
        ("A title\n", {"raw": True}, ""),
        (CODE + "\n", {}, ""),
    ],
)
def test_only_a_split_token_gets_a_warning(coder, prompt, options, said):
    with warnings.catch_warnings(record=True, action="always") as caught:
        cftokens.generate(prompt, coder, max_new_tokens=1, **options)
    found = {str(warning.message).partition(",")[0] for warning in caught if " ends in " in str(warning.message)}
    assert found == ({said} if said else set())
