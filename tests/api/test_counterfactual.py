import dataclasses
import gc
import random
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import toys

import cftokens
from cftokens.engine.session import session
from cftokens.records.comparison import align
from cftokens.sampling import hindsight

SHORT = {"max_new_tokens": 30}
COUPLINGS = pytest.mark.parametrize("coupling", ["step", "clock"])


def wordy(seed=0, tokens=("</s>", "b", " Lyra", " Mae", "ve", " met", " the", " sea", "ra", " Ly", "M", "a", "e", " ")):
    """A model that ignores its context, so that whatever follows an edit depends on the noise alone."""
    logits = torch.randn(len(tokens), generator=torch.Generator().manual_seed(seed)).repeat(len(tokens), 1) / 3
    logits[:, 0] = -torch.inf
    logits[:, 2] = 1
    return cftokens.load(toys.chain(tokens=list(tokens), logits=logits))


@pytest.mark.parametrize("variant", ["", ":4bit", ":8bit", ":bf16"])
@COUPLINGS
def test_no_change_makes_no_difference(folders, variant, coupling):
    factual = cftokens.generate("Hi", folders["a"] + variant, coupling=coupling, **SHORT)
    factual.save("t.json")
    word = factual.text[8:11]
    for options in ({}, {"replace": (word, word)}, {"hold_until": word}):
        same = cftokens.counterfactual("t.json", **options)
        assert same.counterfactual.token_ids == factual.token_ids
        assert (same.first_divergence, same.edit_distance, same.rivals) == (None, 0, None)
    assert cftokens.replay("t.json").first_mismatch is None


@pytest.mark.parametrize(
    "change",
    [
        {"model": "b"},
        {"model": "c"},
        {"prompt": "Ho"},
        {"system": "Be brief."},
        {"temperature": 2, "top_k": 9},
        {"seed": 1},
    ],
)
@COUPLINGS
def test_a_counterfactual_is_what_generate_gives_in_its_world(folders, change, coupling):
    world = {"prompt": "Hi", "model": folders["a"], "coupling": coupling, **SHORT}
    change = change | ({"model": folders[change["model"]]} if "model" in change else {})
    comparison = cftokens.counterfactual(cftokens.generate(**world), **change)
    assert comparison.counterfactual.token_ids == cftokens.generate(**world | change).token_ids
    assert 0 < comparison.edit_distance <= 1


def test_two_tokenizers_share_noise_by_bytes():
    a = toys.chain(2, ["</s>", "a", "b", "c"])
    b = toys.chain(tokens=["<0x63>", "b", "<0x61>", "</s>"], logits=a[0].table.weight.flip(0, 1))
    for seed in range(20):
        assert cftokens.counterfactual(cftokens.generate("b", a, seed=seed, **SHORT), b).first_divergence is None


@pytest.mark.parametrize(("old", "new"), [("Lyra", "Maeve"), ("yr", "a M"), ("ra", ""), (" Lyra", "")])
@COUPLINGS
def test_an_edit_goes_on_with_the_noise_that_followed_the_old_words(old, new, coupling):
    model = wordy(tokens=("</s>", "b", " Lyra", " Mae", "ve", " met", " sea", "ra", " Ly", " L", "M", "a", "e", " "))
    factual = cftokens.generate("b", model, coupling=coupling, **SHORT)
    edited = cftokens.counterfactual(factual, replace=(old, new), max_new_tokens=40).counterfactual
    assert edited.text.startswith(factual.text.replace(old, new, 1))
    edited.save("t.json")
    assert cftokens.replay("t.json", model).agreement == 1
    assert cftokens.counterfactual(edited).counterfactual.token_ids == edited.token_ids


@COUPLINGS
def test_edits_of_edits_keep_the_first_texts_noise(coupling):
    model = wordy()
    factual = cftokens.generate("b", model, coupling=coupling, **SHORT)
    longer = {"max_new_tokens": 50}
    second = factual.text.index(" Lyra", factual.text.index(" Lyra") + 1)
    late = cftokens.counterfactual(factual, replace=(" Lyra", " Maeve"), replace_at=second, **longer).counterfactual
    early = cftokens.counterfactual(late, replace=(" Lyra", " sea met the")).counterfactual
    assert early.text.startswith(factual.text.replace(" Lyra", " sea met the", 1))
    assert cftokens.replay(early).agreement == 1


@pytest.mark.parametrize("target", ["a", "c"])
@COUPLINGS
def test_any_edit_is_forced_exactly(folders, target, coupling):
    chance, model = random.Random(0), cftokens.load(folders["a"])
    factual = cftokens.observe("Hi", "Once upon a time 🦜 Lyra met the café's captain.", model, coupling=coupling)
    for _ in range(15):
        start = chance.randrange(len(factual.text))
        old, new = factual.text[start : start + chance.randint(1, 6)], chance.choice(["", "Maeve", " 日", "</s>"])
        options = {"replace": (old, new), "replace_at": start, "max_new_tokens": 50}
        edited = cftokens.counterfactual(factual, folders[target], **options).counterfactual
        assert edited.text.startswith(factual.text[:start] + new)
        assert cftokens.replay(edited).agreement == 1


def test_hold_until_gives_the_direct_effect(model):
    factual = cftokens.observe("Hi", "Name: Lyra. Age: 31. Income: 500.", model, max_new_tokens=40)
    total = cftokens.counterfactual(factual, replace=("Lyra", "Maeve")).counterfactual
    direct = cftokens.counterfactual(factual, replace=("Lyra", "Maeve"), hold_until="Income:").counterfactual
    assert direct.text[: direct.offsets[direct.forced]] == "Name: Maeve. Age: 31. Income:"
    assert total.text[: total.offsets[total.forced]] == "Name: Maeve"
    assert direct.steps[direct.forced].index == factual.offsets.index(len("Name: Lyra. Age: 31. Income:"))


def test_text_that_is_not_there_is_refused_before_any_model_loads(model):
    factual = cftokens.observe("Hi", "Name: Lyra. Age: 31.", model)
    with pytest.raises(cftokens.InputError, match="Did you mean 'Lyra'"):
        cftokens.counterfactual(factual, "./missing", replace=("Lira", "Maeve"))
    with pytest.raises(cftokens.InputError, match="after the edit"):
        cftokens.counterfactual(factual, "./missing", replace=("Age", "Size"), hold_until="Name")


@COUPLINGS
@pytest.mark.parametrize("variant", ["", ":bf16"])
def test_an_observed_text_comes_back_when_nothing_changes(folders, coupling, variant):
    text, name = "the ship was old, and the storm 🦜 was the near" * 4, folders["c"] + variant
    for seed in range(3):
        closed = cftokens.observe("Hi", text, name, coupling=coupling, seed=seed, complete=True)
        assert cftokens.counterfactual(closed).counterfactual.text == closed.text == text
    going = cftokens.counterfactual(
        cftokens.observe("Hi", text, name, coupling=coupling, max_new_tokens=90)
    ).counterfactual
    assert going.text.startswith(text) and len(going.text) > len(text)


@COUPLINGS
def test_a_hindsight_trace_is_small_and_replays_from_its_file(folders, coupling):
    observed = cftokens.observe("Hi", "Once upon a time", folders["a"], coupling=coupling, **SHORT)
    cftokens.counterfactual(observed, folders["c"]).counterfactual.save("t.json")
    cftokens.observe("Hi", "Something else", folders["b"])
    assert cftokens.replay("t.json").agreement == 1
    assert cftokens.Trace.load("t.json").origin.text == "Once upon a time"
    assert Path("t.json").stat().st_size < 1500 * 40  # a step's worth of noise alone would take more


@pytest.mark.parametrize("options", [{"top_k": 1}, {"temperature": 0}])
def test_an_impossible_text_names_its_token(model, options):
    with pytest.raises(cftokens.InputError, match=r"token 1, ' captain'"):
        cftokens.observe("Hi", " captain", model, **options)


def test_the_first_divergence_has_both_worlds_opinions(folders):
    comparison = cftokens.counterfactual(cftokens.generate("Hi", folders["a"], max_new_tokens=80), folders["b"])
    a, b = comparison.rivals
    at, texts = comparison.first_divergence, (comparison.factual.text, comparison.counterfactual.text)
    assert texts[0][:at] == texts[1][:at] and texts[0][at] != texts[1][at]
    assert (a.other.token_id, a.other.noise) == (b.own.token_id, b.own.noise)
    assert (b.other.token_id, b.other.noise) == (a.own.token_id, a.own.noise)


def test_alignment_covers_both_texts():
    chance = random.Random(0)
    for _ in range(300):
        a, b = ("".join(chance.choices(["ship", "storm", " ", " ", ".", "\n"], k=chance.randint(0, 12))) for _ in "ab")
        spans = align(a, b)
        pieces = [
            (a[s.factual.start : s.factual.stop], b[s.counterfactual.start : s.counterfactual.stop]) for s in spans
        ]
        assert ("".join(x for x, _ in pieces), "".join(y for _, y in pieces)) == (a, b)
        assert all(x == y for span, (x, y) in zip(spans, pieces, strict=True) if span.same)


def test_a_trace_of_an_object_is_never_replayed_on_a_namesake():
    trace = cftokens.generate("Hi", toys.tiny(seed=77), max_new_tokens=3)
    gc.collect()
    with pytest.raises(cftokens.InputError, match="passed in as an object"):
        cftokens.replay(trace)
    assert cftokens.replay(trace, toys.tiny(seed=77)).agreement == 1


def test_changed_local_weights_get_a_warning():
    trace = cftokens.generate("Hi", toys.saved(toys.tiny(), "m"), **SHORT)
    session.pool._latest.clear()
    toys.saved(toys.perturbed(), "m")
    with pytest.warns(UserWarning, match="have changed"):
        cftokens.replay(trace)


@COUPLINGS
def test_an_audit_finds_where_another_model_parts(folders, coupling):
    factual = cftokens.generate("Hi", folders["a"], coupling=coupling, max_new_tokens=80)
    audit = cftokens.replay(factual, folders["b"])
    parting = cftokens.counterfactual(factual, folders["b"]).rivals[0].step
    assert audit.first_mismatch == parting if coupling == "step" else audit.first_mismatch is not None
    assert 0.2 < audit.agreement < 1 and audit.mismatches[0].gap > 0 and audit.tokens == len(factual.token_ids)
    assert cftokens.replay(factual, folders["c"]).agreement < 0.2


@pytest.mark.parametrize(("shift", "near_tie"), [(1e-4, True), (0.1, False)])
def test_a_near_tie_is_told_from_a_mismatch(shift, near_tie):
    def model(lead):
        return toys.chain(tokens=["</s>", "a", "b"], logits=torch.tensor([-9, lead, 0]).repeat(3, 1))

    trace = cftokens.generate("b", model(shift), temperature=0, max_new_tokens=2)
    replay = cftokens.replay(trace, model(-shift))
    assert (replay.agreement, replay.near_ties, replay.first_mismatch) == ((0, 2, None) if near_tie else (0, 0, 0))


@pytest.mark.parametrize(("lead", "near_ties"), [(1.5, 2), (2.5, 0)])
def test_8_bit_on_stock_kernels_has_the_widest_near_ties(lead, near_ties):
    def model(lead):
        return toys.chain(tokens=["</s>", "a", "b"], logits=torch.tensor([-9, lead, 0]).repeat(3, 1))

    trace, coarse = cftokens.generate("b", model(1.0), temperature=0, max_new_tokens=2), cftokens.load(model(-lead))
    coarse.info, coarse.keeps_tokens = dataclasses.replace(coarse.info, quantization="8bit"), False
    assert cftokens.replay(trace, coarse).near_ties == near_ties


def test_a_trace_whose_text_was_altered_does_not_pass(model):
    trace = cftokens.generate("Hi", model, max_new_tokens=3)
    with pytest.raises(cftokens.InputError, match="altered"):
        cftokens.replay(dataclasses.replace(trace, text="I confess."))


@pytest.mark.parametrize("coupling", ["step", "clock", "stream"])
def test_exported_noise_is_the_noise_that_was_used(folders, coupling):
    size = cftokens.build_vocab([folders["c"], folders["a"]])["joint_length"]
    trace = cftokens.generate("Hi", folders["a"], coupling=coupling, max_new_tokens=12)
    noise, columns = cftokens.export_noise(trace, "noise.safetensors")
    assert torch.equal(safetensors.torch.load_file("noise.safetensors")["noise"], noise) and noise.shape == (12, size)
    spellings = toys.byte_tokenizer().convert_ids_to_tokens(trace.token_ids)
    used = [noise[at, columns.index(spelled)].item() for at, spelled in enumerate(spellings)]
    assert used == pytest.approx([step.noise for step in trace.steps], abs=1e-3)


def test_noise_is_never_worked_out_from_a_model_that_has_changed():
    network, tokenizer = toys.tiny()
    factual = cftokens.generate("Hi", network, tokenizer, coupling="clock", **SHORT)
    observed = cftokens.observe("Hi", "Once upon a time", network, tokenizer)
    cftokens.observe("Hi", "Something else", network, tokenizer)
    with network.model.layers[0].register_forward_hook(lambda _, __, output: output + 1):
        for trace, options in ((factual, {"hold_until": factual.text[10:13]}), (observed, {})):
            with pytest.raises(cftokens.InputError, match="changed since"):
                cftokens.counterfactual(trace, network, tokenizer, **options)


def test_a_complete_text_ends_with_the_stop_id_that_the_model_prefers():
    model = toys.chain(logits=torch.tensor([-9.0, 0, 0, -9, 0]).repeat(5, 1))
    assert cftokens.observe("b", "b", model, complete=True, top_p=0.9).token_ids == [4, 1]


def test_an_observation_is_never_dropped_silently(model):
    observed = cftokens.observe("Hi", "Lyra met the captain", model)
    for change in ({"coupling": "clock"}, {"decoder": "power"}):
        with pytest.raises(cftokens.InputError, match="observed text's noise"):
            cftokens.counterfactual(observed, **change)
    with pytest.raises(cftokens.InputError, match="`stop`"):
        cftokens.observe("Hi", "Lyra met the captain", model, stop="met")


def test_a_16_bit_trace_passes_an_audit_in_32_bits(folders):
    audit = cftokens.replay(cftokens.generate("Hi", folders["a"] + ":bf16", max_new_tokens=200), folders["a"] + ":fp32")
    assert audit.first_mismatch is None and audit.agreement > 0.8


def test_replay_warns_of_a_prompt_that_was_altered(model):
    trace = cftokens.generate("Hi", model, max_new_tokens=3)
    with pytest.warns(UserWarning, match="prompt"):
        cftokens.replay(dataclasses.replace(trace, prompt=trace.prompt.changed("Ho")))


@COUPLINGS
def test_two_observations_of_one_object_keep_their_own_noise(coupling):
    pair, options = toys.tiny(), {"coupling": coupling, **SHORT}
    first = cftokens.observe("Hi", "Once upon a time", pair, **options)
    expected = cftokens.export_noise(first)[0]
    written = cftokens.generate("Hi", pair, coupling="clock", **SHORT)
    with pair[0].model.layers[0].register_forward_hook(lambda _, __, output: output + 1):
        cftokens.observe("Hi", "Once upon a time", pair, **options)
        for trace in (first, written):
            with pytest.raises(cftokens.InputError, match="changed since"):
                cftokens.export_noise(trace)
    assert torch.equal(cftokens.export_noise(first)[0], expected)


def test_an_edit_under_clock_replays_after_its_model_has_moved():
    factual = cftokens.generate("Hi", toys.saved(toys.tiny(), "old"), coupling="clock", **SHORT)
    edited = cftokens.counterfactual(factual, replace=(factual.text[8:11], "Maeve")).counterfactual
    Path("old").rename("new")
    assert cftokens.replay(edited, "new").agreement == 1


def test_forced_text_is_whole_whatever_stop_strings_it_holds(model):
    factual = cftokens.observe("Hi", "Name: Lyra", model, stop=".", **SHORT)
    for most in (2, 40):
        edited = cftokens.counterfactual(factual, replace=("Lyra", "Lyra, M.D."), max_new_tokens=most).counterfactual
        assert edited.text.startswith("Name: Lyra, M.D.") and (len(edited.steps) > edited.forced) == (most == 40)
        assert cftokens.counterfactual(edited).first_divergence is None
    assert cftokens.replay(edited).agreement == 1


def test_holding_a_text_through_its_stop_string_changes_nothing():
    model = wordy(tokens=("</s>", "b", " Lyra", " sea.", " met"))
    factual = cftokens.generate("b", model, stop=".")
    held = cftokens.counterfactual(factual, hold_until=factual.text).counterfactual
    assert (held.text, held.finish_reason) == (factual.text, "stop_string")


@pytest.mark.parametrize("reason", ["stop", "stop_string", "length"])
def test_a_text_that_does_not_end_as_it_says_differs(model, reason):
    trace = cftokens.generate("Hi", model, max_new_tokens=5)
    cut = dataclasses.replace(
        trace, finish_reason=reason, settings=dataclasses.replace(trace.settings, max_new_tokens=9)
    )
    assert cftokens.replay(cut).first_mismatch == 5


@COUPLINGS
def test_a_long_observation_is_kept_out_of_memory_and_a_longer_one_is_refused(coupling, monkeypatch):
    model, text = cftokens.load(toys.tiny(vocab_size=20_000)), "#" * 100
    monkeypatch.setattr(hindsight, "_BYTES_IN_MEMORY", 2**20)
    with mock.patch.object(hindsight, "io", None):
        observed = cftokens.observe("Hi", text, model, coupling=coupling, max_new_tokens=100)
    assert cftokens.counterfactual(observed, model).counterfactual.text == text
    monkeypatch.setattr(hindsight, "_MOST_BYTES", 2**22)
    with pytest.raises(cftokens.InputError, match="limit is 52"):
        cftokens.observe("Hi", text, model)


def test_python_takes_quantize_and_dtype(folders, model):
    trace = cftokens.generate("Hi", folders["a"], dtype="bf16", max_new_tokens=2)
    info = cftokens.counterfactual(trace, quantize=4).counterfactual.model
    assert (trace.model.dtype, info.dtype, info.quantization) == ("bfloat16", "bfloat16", "4bit")
    assert info.label.endswith(":4bit:bf16")
    with pytest.raises(cftokens.InputError, match="by name"):
        cftokens.generate("Hi", model, quantize=4)
