"""A message names an option as its reader wrote it."""

import pytest

import cftokens


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        ("--top-k must be 0 or more.", "`top_k` must be 0 or more."),
        ("It was made with --temperature 0.7, not 1.", "It was made with `temperature=0.7`, not 1."),
        ("Use --decoder power (--chat-option too).", "Use `decoder='power'` (`chat_options` too)."),
        ('Give --program "agent --fast".', 'Give `program="agent --fast"`.'),
        ("The model's --replace: 'a --b' isn't there.", "The model's `replace`: 'a --b' isn't there."),
        ("Run `cftokens eval --program`, in /a/--b.", None),
        ("It failed:\n  usage: agent --model NAME", None),
    ],
)
def test_python_reads_keywords_and_a_users_text_stays(message, in_python):
    error = cftokens.InputError(message)
    assert (str(error), error.message) == (in_python or message, message)


def test_each_front_end_has_its_own_spelling(cli, folders):
    with pytest.raises(cftokens.InputError, match=r"^`max_new_tokens` must"):
        cftokens.generate("Hi", folders["a"], max_new_tokens=-1)
    assert "--max-new-tokens must" in cli("generate Hi --max-new-tokens -1", status=2).err
