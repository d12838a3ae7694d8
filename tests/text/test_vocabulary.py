import json
import random
from pathlib import Path

import pytest
import real_tokenizers
import toys
import transformers
from tokenizers import Tokenizer, decoders, models

import cftokens
from cftokens.options.names import DEFAULT_MODELS
from cftokens.text import entries
from cftokens.text.table import TextStream, TokenTable

TOKENIZERS = [toys.byte_tokenizer, toys.piece_tokenizer, real_tokenizers.llama, real_tokenizers.mistral]
FRAGMENTS = ["the", " the", " ", "  ", "\n", "é", "🦜", "日本", "</s>", "Lyra", "'s", "\t", "0x41", "<0x41>", "Ġ"]


def read(name, folder="vocab"):
    return json.loads(Path(folder, name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("make", TOKENIZERS)
def test_any_text_is_spelled_exactly_and_streams_whole(make):
    table, chance = TokenTable(make()), random.Random(0)
    for _ in range(100):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 6)))
        stream, tokens = TextStream(strip_space=False), table.spell(text.encode())
        assert "".join(stream.feed(table.pieces[token]) for token in tokens) == text


@pytest.mark.parametrize("make", TOKENIZERS)
def test_text_is_what_the_tokenizer_decodes(make):
    tokenizer, text = make(), "Once upon a time, 🦜 said:\n  café!"
    table, tokens = TokenTable(tokenizer), tokenizer.encode(text)
    assert TextStream(table.strips_space).feed(table.join(tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_llama_and_mistral_meet_by_bytes():
    llama, mistral = TokenTable(real_tokenizers.llama()), TokenTable(real_tokenizers.mistral())
    (a,), (b,) = (table.ids_of[entries.text(b" the")] for table in (llama, mistral))
    assert (llama.spellings[a], mistral.spellings[b]) == ("Ġthe", "▁the")
    assert len({*llama.spellings.values()} & {*mistral.spellings.values()}) == 10_606
    assert len(llama.ids_of.keys() & mistral.ids_of.keys()) == pytest.approx(29_110, abs=2)
    assert sum(len(ids) - 1 for ids in mistral.ids_of.values()) == 125


def test_an_added_token_is_literal_text():
    tokenizer = toys.byte_tokenizer()
    tokenizer.add_tokens(["đem"])
    assert TokenTable(tokenizer).pieces[len(tokenizer) - 1] == "đem".encode()


def test_gaps_in_the_ids_are_never_sampled():
    backend = Tokenizer(models.BPE({"</s>": 0, "a": 1, "b": 4}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    network, _ = toys.chain(tokens=["</s>", "a", "x", "y", "b"])
    assert {token for text in toys.sampled((network, tokenizer), 50, max_new_tokens=5) for token in text} == {0, 1, 4}


def test_every_entry_has_a_spelling_of_its_own():
    chance = random.Random(0)
    found = [entries.END, entries.control("<s>"), entries.text(b"<end of text>"), entries.text(b"<control <s>>")]
    for entry in found + [entries.text(chance.randbytes(4)) for _ in range(300)]:
        assert entries.from_spelling(entries.spelling(entry)) == entry


def test_adding_a_model_keeps_ids_and_changes_no_text(folders):
    before = cftokens.generate("Hi", folders["a"], max_new_tokens=12)
    cftokens.build_vocab([folders["a"]])
    ids = read("token2id.json")
    info = cftokens.build_vocab([folders["c"]])
    grown = read("token2id.json")
    assert "Ġthe" in ids and ids.items() < grown.items()
    assert read("id2token.json") == {str(i): token for token, i in grown.items()}
    assert read("vocab_info.json") == info
    assert sum(info["vocab_length"].values()) - info["common_tokens"][folders["a"]][folders["c"]] == len(grown)
    assert cftokens.generate("Hi", folders["a"], max_new_tokens=12).token_ids == before.token_ids


def test_matching_by_string_numbers_spellings_in_order(folders):
    cftokens.build_vocab([folders["c"], folders["a"]], match="string")
    vocabularies = [make().get_vocab() for make in (toys.piece_tokenizer, toys.byte_tokenizer)]
    expected = dict.fromkeys(token for ids in vocabularies for token in sorted(ids, key=ids.get))
    assert read("token2id.json") == {token: i for i, token in enumerate(expected)}
    with pytest.raises(cftokens.InputError, match="another `vocab_dir`"):
        cftokens.build_vocab([folders["a"]], match="bytes")


def test_stream_noise_needs_the_vocabulary_that_it_was_drawn_over(model, folders):
    with pytest.raises(cftokens.InputError, match="build-vocab"):
        cftokens.generate("Hi", model, coupling="stream")
    Path("vocab").mkdir()  # as the published script leaves it
    Path("vocab/token2id.json").write_text(json.dumps(toys.byte_tokenizer().get_vocab()))
    trace = cftokens.generate("Hi", model, coupling="stream", max_new_tokens=9)
    assert cftokens.replay(trace).agreement == 1
    with pytest.raises(cftokens.InputError, match="lacks"):
        cftokens.counterfactual(trace, folders["c"])
    cftokens.build_vocab([folders["c"]])
    with pytest.raises(cftokens.InputError, match="another joint vocabulary"):
        cftokens.replay(trace)


@pytest.mark.parametrize("content", ["[1]", '{"a": 1}', '{"a": "0"}', "{"])
def test_a_damaged_vocabulary_is_refused_and_left_alone(folders, content):
    Path("vocab").mkdir()
    Path("vocab/token2id.json").write_text(content)
    with pytest.raises(cftokens.InputError, match=r"token2id\.json"):
        cftokens.build_vocab([folders["a"]])
    assert Path("vocab/token2id.json").read_text() == content


def test_the_shipped_models_file_lists_the_default_models():
    assert tuple(read("models.json", Path(__file__).parents[2] / "vocab")["models"]) == DEFAULT_MODELS
