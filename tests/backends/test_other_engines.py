"""What can be tested of llama.cpp and vLLM without them. tests/engines has the rest."""

import dataclasses
import importlib.util
import random
from types import SimpleNamespace

import pytest
import torch
import toys

import cftokens
from cftokens.backends.llama_cpp.files import chosen
from cftokens.backends.pool import ModelPool
from cftokens.backends.vllm.options import recorded
from cftokens.options.names import LoadOptions, parse_name
from cftokens.options.settings import Settings
from cftokens.runs.provenance import Provenance
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.device_race import DeviceRace, Entrant
from cftokens.sampling.race import Sampler


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("org/repo:Q4_K_M", ("org/repo:Q4_K_M", None, None, "llama.cpp")),
        ("org/repo@v1:UD-IQ2_M", ("org/repo:UD-IQ2_M", "v1", None, "llama.cpp")),
        ("org/repo:one.gguf", ("org/repo:one.gguf", None, None, "llama.cpp")),
        ("org/repo:vllm:fp32", ("org/repo", None, "float32", "vllm")),
        ("org/repo:bf16", ("org/repo", None, "bfloat16", None)),
    ],
)
def test_names(text, parts):
    name = parse_name(text)
    assert (name.name, name.revision, name.dtype, name.backend) == parts


def test_a_type_picks_its_file_or_its_parts():
    listed = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf", "m-BF16.gguf", "a.Q8_0.gguf", "b.Q8_0.gguf"]
    parts = [f"F16/m-F16-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert [chosen(listed + parts, tag, "r") for tag in ("q4_k", "F16", "a.Q8_0.gguf")] == [
        listed[:1],
        parts,
        listed[4:5],
    ]
    for tag, message in (("Q8_0", "several files"), ("Q2_K", "no file for Q2_K. It has a.Q8_0")):
        with pytest.raises(cftokens.InputError, match=message):
            chosen(listed, tag, "r")


@pytest.mark.parametrize("draft", ["mtp-M-Q8_0.gguf", "M-draft-Q8_0.gguf", "MTP/M-Q8_0.gguf", "eagle3-M-Q8_0.gguf"])
def test_a_draft_file_is_taken_only_by_its_full_name(draft):
    with pytest.raises(cftokens.InputError, match="no file for Q8_0"):
        chosen([draft, "M-Q4_0.gguf"], "Q8_0", "org/M-GGUF")
    for tag in ("Q8_0", "M-Q8_0.gguf"):
        assert chosen([draft, "M-Q8_0.gguf"], tag, "org/M-GGUF") == ["M-Q8_0.gguf"]
    assert chosen([draft, "M-Q8_0.gguf"], draft, "org/M-GGUF") == [draft]


def test_a_model_may_have_such_a_word_in_its_own_name():
    assert chosen(["M-MTP-Q8_0.gguf", "mtp-M-Q8_0.gguf"], "Q8_0", "org/M-MTP-GGUF") == ["M-MTP-Q8_0.gguf"]
    assert chosen(["Eagle-7B-Q8_0.gguf"], "Q8_0", "org/Eagle-7B-GGUF") == ["Eagle-7B-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate Hi --model m.gguf", 'pip install ".[gguf]"'),
        ("generate Hi --model none.gguf", "no model file"),
        ("generate Hi --model a:vllm", 'pip install ".[vllm]"'),
        ("generate Hi --model a:vllm:4bit", "vllm cannot do :4bit"),
        ("generate Hi --model a:vllm --decoder power", "vllm cannot do --decoder power"),
        ("counterfactual Hi --from a --to a:vllm --coupling clock", "vllm cannot do --coupling clock"),
        ("counterfactual Hi --from a --to a:vllm --observed Ho", "vllm cannot do --observed"),
        ("run m.gguf --model m.gguf --draft lookup -o r.jsonl", "llama.cpp cannot do --draft"),
    ],
)
def test_what_is_missing_is_said_before_any_work(cli, monkeypatch, tmp_path, line, message):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name not in ("vllm", "llama_cpp") and find(name, *rest)
    )
    (tmp_path / "m.gguf").write_text("Hi")
    assert message in cli(line, status=2).err and not (tmp_path / "home").exists()


@pytest.mark.parametrize("pair", [toys.chain, lambda: toys.tiny(tokenizer=toys.piece_tokenizer())])
def test_the_race_on_a_device_is_the_race(pair):
    """Rows come in any order, several to a slot, at steps that the host knows only roughly."""
    columns, chance = cftokens.load(*pair()).columns, random.Random(0)
    kinds = [
        {},
        {"temperature": 0},
        {"top_k": 3},
        {"top_p": 0.6, "temperature": 2},
        {"min_p": 0.2, "top_k": 4, "top_p": 0.9},
    ]
    entrants = [Entrant(Settings(seed=2**63 + n, **kind), reports=True) for n, kind in enumerate(kinds)]
    entrants += [
        Entrant(Settings(), [(2, 0), (4, 0)], 7, True),
        Entrant(Settings(top_k=2), [(3, 0), (4, 1)], 2, True, True),
    ]
    race, generator = DeviceRace(columns, 8), torch.Generator().manual_seed(0)
    for slot, entrant in enumerate(entrants):
        race.enter(slot, entrant)
    for about in (0, 1, 200, 390, 5000, 40):
        places = [(slot, about + ahead) for slot in range(8) for ahead in range(3)]
        chance.shuffle(places)
        logits = 2 * torch.randn(len(places), columns.width, generator=generator)
        raced = race.apply(logits.clone(), *torch.tensor(places).T, dict.fromkeys(range(8), about + 9))
        for before, after, (slot, number) in zip(logits, raced, places, strict=True):
            if slot == 7:
                assert torch.equal(before, after)
                continue
            entrant, top = entrants[slot], after.topk(3)
            step = entrant.step(
                number, int(top.indices[0]), dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), columns
            )
            sampler, index = Sampler(columns, entrant.settings, 2), entrant.index(number)
            (own,) = sampler.sample(before[None], [StepCoupling(entrant.settings.seed, columns.keys)], [index])
            if step.forced:
                assert not entrant.audits or (step.margin > 0) == (
                    columns.leader(own.token_id) == columns.leader(step.token_id)
                )
                (own,) = sampler.force(before[None], [entrant.forced[number][0]], [index])
            assert (step.token_id, step.index) == (own.token_id, own.index)
            assert step.logprob == pytest.approx(own.logprob, abs=1e-4)
            assert step.forced or (step.noise, step.margin) == pytest.approx((own.noise, own.margin), abs=1e-4)


def test_a_trace_records_the_options_of_vllm_that_change_the_logits():
    given = {"quantization": "fp8", "tensor_parallel_size": 4, "max_model_len": 4096, "load_format": "auto"}
    assert recorded(given, has_longrope=False) == {"quantization": "fp8"}
    assert recorded(given, has_longrope=True) == {"quantization": "fp8", "max_model_len": 4096}
    assert recorded({"max_num_seqs": 8}, has_longrope=False) is None


def test_a_vllm_run_resumes_with_the_options_that_it_recorded_and_no_others(model):
    def resume(stored, now):
        provenance = Provenance(ModelPool(), LoadOptions())
        provenance.info = stored
        provenance.checked(SimpleNamespace(info=now, table=model.table))

    plain = dataclasses.replace(model.info, backend="vllm", arithmetic="stock")
    changed = dataclasses.replace(plain, backend_options={"disable_sliding_window": True})
    with pytest.raises(cftokens.InputError, match="backend options differs"):
        resume(plain, changed)
    resume(changed, changed)
