"""The code path of a GPU. Each test runs on a pretend device, and, marked `cuda`, on a real one. None downloads."""

import contextlib
import shutil
from pathlib import Path

import pretend_cuda
import pytest
import torch
import toys
from steering_files import directions, save
from torch.nn.attention import SDPBackend, sdpa_kernel

import cftokens
from cftokens.backends.transformers import arithmetic, attention, devices
from cftokens.backends.transformers.cuda import checks
from cftokens.cli import main
from cftokens.engine.scheduler import Scheduler
from cftokens.options.settings import Settings
from cftokens.sampling import noise
from cftokens.sampling.device_race import DeviceRace, Entrant
from cftokens.text.prompt import Prompt

PROMPTS = ["Hi", "Tell me a story about the sea.", "Once upon a time"]
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("bf16")
    small = {"num_hidden_layers": 1}
    pairs = {
        "a": toys.tiny(**small),
        "b": toys.perturbed(**small),
        "c": toys.tiny("mistral", toys.piece_tokenizer(), **small),
    }
    return {
        name: toys.saved((network.bfloat16(), tokenizer), root / name) for name, (network, tokenizer) in pairs.items()
    }


@pytest.fixture
def names(checkpoints):
    """Copies, so that no model stays loaded from another test."""
    return {name: str(Path(shutil.copytree(folder, name)).resolve()) for name, folder in checkpoints.items()}


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """A context in which `device="auto"` is a GPU."""
    if request.param == "pretend" and torch.cuda.is_available():
        pytest.skip("there is a real one")
    return pretend_cuda.device if request.param == "pretend" else contextlib.nullcontext


def ids(model, **options):
    return [trace.token_ids for trace in toys.batch(model, PROMPTS, range(3), batch_size=2, **SHORT | options)]


def test_the_noise_has_the_cpus_bits(gpu):
    keys = torch.randint(-(2**63), 2**63 - 1, (262_144,), generator=torch.Generator().manual_seed(0))
    rows = [noise.row_key(seed, "token", 0) for seed in range(4)]
    with gpu():
        there = noise.uniforms(rows, keys.to("cuda:0"))
        assert there.is_cuda
        there = there.cpu()
    assert torch.equal(there, noise.uniforms(rows, keys))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a", {}),
        ("a", {"temperature": 0, "draft": "lookup"}),
        ("c", {"coupling": "clock", "top_p": 0.9, "top_k": 50}),
        ("a", {"coupling": "clock", "draft": "c", "lookahead": 2}),
        ("a", {"draft": "b", "accept": "rejection", "lookahead": 2}),
        ("c", {"pattern": "[a-z ]+", "draft": "a", "lookahead": 1}),
        ("a", {"draft": "ngram:text.txt", "lookahead": 1}),
        ("a", {"decoder": "power", "mcmc_steps": 1, "max_new_tokens": 3}),
        ("a:8bit", {"int8_threshold": 2}),
    ],
    ids=str,
)
def test_the_tokens_are_the_cpus(gpu, names, name, options):
    Path("text.txt").write_text(toys.CORPUS[0])
    options = options | {"draft": names.get(options.get("draft"), options.get("draft"))}
    loading = {"int8_threshold": options.pop("int8_threshold", None)}
    expected = ids(cftokens.load(f"./{name}", device="cpu", **loading), device="cpu", **options)
    with gpu():
        model = cftokens.load(f"./{name}", **loading)
        assert (model.info.device, model.info.dtype, model.info.arithmetic) == ("cuda", "float32", "fused")
        assert ids(model, **options) == expected


def test_edits_and_attributions_give_the_cpus_results(gpu, names):
    steer = save("calm.gguf", directions(0))

    def results(**device):
        trace = cftokens.generate("Hi. Go on.", "./a", steer=steer, **SHORT, **device)
        location = cftokens.locate(PROMPTS[:1], "./a", "./b", by="module", **SHORT, **device)
        drops = [part.logprob_drop for part in cftokens.explain(trace, of="prompt", **device).parts]
        return [*trace.token_ids, *drops, *(part.kl for part in location.parts)]

    expected = results(device="cpu")
    with gpu():
        assert results() == pytest.approx(expected, abs=1e-3)


def test_every_command_runs(gpu, names, capsys):
    Path("p.txt").write_text("Hi\nTell me a story.\n")
    lines = [
        "generate Hi --model a --coupling clock --max-new-tokens 5",
        "noise last",
        "explain last --scorer length --samples 1",
        "counterfactual --trace last --replace-token random --to-repetition-penalty 2 --to-presence-penalty 1",
        "counterfactual Hi --from a --to c --observed Lyra --replace y e --coupling clock --samples 2 --max_length 6",
        "replay last",
        "counterfactual Hi --from a --to b --observed Lyra --complete --max-new-tokens 4",
        "run p.txt --model a:bf16 --max-new-tokens 3 -o r.jsonl",
        "replay r.jsonl",
        "build-vocab --models a",
        "generate Hi --model a --coupling stream --max-new-tokens 3",
        "replay last",
        "eval p.txt --models a b --samples 2 --max-new-tokens 3 --scorer length -o e",
    ]
    with gpu():
        for line in lines:
            with pytest.raises(SystemExit) as done:
                main(line.split())
            assert done.value.code == 0, (line, capsys.readouterr().err)
    assert cftokens.Trace.load("last").model.device == "cuda"
    assert cftokens.replay("e/runs/a.jsonl", device="cpu").agreement == 1


def test_the_split_product_is_within_its_tolerance_and_one_term_is_not(gpu):
    x, weight = torch.randn(2, 5, 512), torch.randn(64, 512).bfloat16()
    expected = arithmetic.widened(x, weight)
    with gpu():
        there = arithmetic.split(x.to("cuda:0"), weight.to("cuda:0")).cpu()
    errors = [
        (one - expected).norm() / expected.norm() for one in (there, arithmetic.widened(x.bfloat16().float(), weight))
    ]
    assert errors[0] < 1e-5 < 1e-3 < errors[1]


def steps(name, rows, **options):
    """A scheduler whose rows, of unequal lengths, are under way."""
    arm, scheduler = toys.arm(name, **options), Scheduler(rows)
    for seed in range(rows):
        scheduler.admit(arm.request(Prompt.of(PROMPTS[seed % 3]), seed).row())
    scheduler.step()
    return scheduler


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_a_step_waits_once_and_has_as_many_operators_whatever_the_batch(names, coupling):
    found = []
    with pretend_cuda.device() as counts:
        for rows in (3, 12):
            scheduler = steps("./c", rows, coupling=coupling, top_p=0.9, top_k=50)
            counts.reset()
            scheduler.step()
            assert counts.waits == {"cftokens.sampling.race:race": 1}
            found.append(counts.operators.total())
    assert found[0] == found[1]


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_replay_does_not_wait_for_each_token(names, coupling):
    trace = cftokens.generate("Hi", "./a", coupling=coupling, max_new_tokens=30, device="cpu")
    with pretend_cuda.device() as counts:
        model = cftokens.load("./a")
        counts.waits.clear()
        assert cftokens.replay(trace, model).agreement == 1
    assert counts.waits.total() <= 3 < len(trace.steps), counts.waits


def test_workers_share_the_gpus_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70, 80))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert devices.placement("auto") == {"device_map": "auto", "max_memory": dict.fromkeys((4, 5, 6, 7), 70)}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert devices.placement("auto") == {"device_map": "cuda:1"}


# The pretend device has no random generator of its own, no 4-bit kernels and no real waits.


@pytest.mark.cuda
@pytest.mark.parametrize("variant", ["", ":fp32", ":bf16", ":4bit", ":8bit"])
@pytest.mark.parametrize("coupling", ["step", "clock", "stream"])
def test_a_trace_replays(names, variant, coupling):
    cftokens.build_vocab(["./a"])
    trace = cftokens.generate("Hi", "./a" + variant, coupling=coupling, max_new_tokens=40)
    assert trace.model.device == "cuda" and cftokens.replay(trace).first_mismatch is None
    assert cftokens.counterfactual(trace).first_divergence is None


@pytest.mark.cuda
@pytest.mark.parametrize("check", checks.ALL, ids=lambda check: check.name)
def test_a_kernel_passes_its_check(check):
    assert check.fault(torch.device("cuda:0")) is None


@pytest.mark.cuda
def test_attention_needs_no_kernel_but_the_memory_efficient_one(names, monkeypatch):
    model = cftokens.load("./a")
    expected = ids(model)
    monkeypatch.setattr(attention, "without_cudnn", lambda _: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION))
    assert ids(model) == expected


@pytest.mark.cuda
def test_4_bit_gives_the_cpus_tokens(names):
    assert ids(cftokens.load("./a:4bit"), draft="lookup") == ids(cftokens.load("./a:4bit", device="cpu"))


@pytest.mark.cuda
@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_a_step_waits_for_a_real_device_once(names, coupling):
    scheduler = steps("./c", 8, coupling=coupling, top_p=0.9, top_k=50)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as caught:
            scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_the_race_for_vllm_never_waits_for_the_device(gpu, names):
    logits = torch.randn(6, 340, generator=torch.Generator().manual_seed(0))
    entrants = [Entrant(Settings(top_p=0.9), reports=True), Entrant(Settings(), [(5, 0)]), None]
    slots, steps = torch.tensor([[0, 0, 1, 1, 2, 2], [0, 1, 0, 1, 0, 1]])

    def tokens(columns):
        race = DeviceRace(columns, 3)
        for slot, entrant in enumerate(entrants):
            race.enter(slot, entrant)
        given = [one.to(columns.device, copy=True) for one in (logits[:, : columns.width], slots, steps)]
        return lambda: race.apply(*given, dict.fromkeys(range(3), 0)).argmax(1)

    expected = tokens(cftokens.load(names["a"], device="cpu").columns)()
    with gpu():
        raced = tokens(cftokens.load(names["a"]).columns)
        found = raced().tolist()
    assert found == expected.tolist()
    if not torch.cuda.is_available():
        with pretend_cuda.device() as counts:
            raced = tokens(cftokens.load(names["a"]).columns)
            counts.waits.clear()
            raced()
        assert not counts.waits
