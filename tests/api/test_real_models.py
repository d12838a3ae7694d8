import pytest

import cftokens

pytestmark = pytest.mark.download
T5 = "google/flan-t5-small"


def test_the_published_scripts_result_is_reproduced():
    """The text is what the script of Corvelo Benz et al. gives on a CPU in fp32."""
    assert cftokens.build_vocab(["smol-135m", "gpt2", T5], match="string")["joint_length"] == 90_068
    options = {"system": "Keep your responses short and to the point.", "max_new_tokens": 32, "device": "cpu"}
    trace = cftokens.generate("Tell me a story about a captain.", "smol-135m", coupling="stream", **options)
    assert trace.text == (
        "Once upon a time, there was a young captain named Captain Jameson. He was a skilled and fearless sailor,"
        " known for his bravery and bravery. One day"
    )
    assert len(trace.model.revision) == 40
    assert cftokens.replay(trace, device="cpu").agreement == 1


def test_gpt2_and_t5_meet_by_bytes():
    for match, common in (("string", 4152), ("bytes", 18_867)):
        assert cftokens.build_vocab(["gpt2", T5], match=match, vocab_dir=match)["common_tokens"]["gpt2"][T5] == common


def test_t5():
    model, pieces = cftokens.load(T5), []
    trace = cftokens.generate("Translate to German: The house is small.", model, temperature=0, on_text=pieces.append)
    assert "".join(pieces) == trace.text == model.table.tokenizer.decode(trace.token_ids, skip_special_tokens=True)
    assert "Haus" in trace.text and trace.finish_reason == "stop"
    with pytest.warns(UserWarning, match="'{', '}'"):
        typed = cftokens.generate("Fill {this} </s> in", model, max_new_tokens=1)
    assert typed.prompt_token_ids.count(1) == 1
