"""Every kind of run has the same check, and a refusal costs no row."""

import gc
import shutil
import weakref
from pathlib import Path

import pytest
import toys

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
PROMPTS, SHORT = ["Hi", "Tell me a story.", "Once"], {"max_new_tokens": 8}


def drop_last_row(path):
    Path(path).write_bytes(b"".join(Path(path).read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("is_finished", [False, True])
def test_the_counterfactual_of_a_run_refuses_a_model_that_was_hooked_since(model, is_finished):
    cftokens.run(PROMPTS, model, output="r.jsonl", **SHORT)
    pair = toys.perturbed()
    cftokens.counterfactual("r.jsonl", pair, output="o.jsonl")
    if not is_finished:
        drop_last_row("o.jsonl")
    pair[0].model.layers[0].register_forward_hook(lambda _, __, output: output + 1)
    with pytest.raises(cftokens.InputError, match=r"Cannot resume o\.jsonl: the model object no longer"):
        cftokens.counterfactual("r.jsonl", pair, output="o.jsonl")


def test_the_counterfactual_of_a_run_refuses_a_model_that_was_retrained_since(folders):
    shutil.copytree(folders["a"], "m")
    cftokens.run(PROMPTS, "m", output="r.jsonl", **SHORT)
    cftokens.counterfactual("r.jsonl", output="o.jsonl", temperature=1)
    drop_last_row("o.jsonl")
    shutil.copy(Path(folders["b"], "model.safetensors"), "m")
    with pytest.raises(cftokens.InputError, match="revision differs"):
        cftokens.counterfactual("r.jsonl", output="o.jsonl", temperature=1)


@pytest.mark.parametrize("edit", [{"replace": (".", "x")}, {"replace": ("(.)", r"\1")}], ids=["tokens", "noise"])
def test_the_counterfactual_of_a_run_refuses_a_source_that_was_edited_since(model, edit):
    cftokens.run(PROMPTS, model, output="r.jsonl", **SHORT)
    cftokens.counterfactual("r.jsonl", output="o.jsonl", temperature=1)
    drop_last_row("o.jsonl")
    cftokens.counterfactual("r.jsonl", output="edited.jsonl", regex=True, **edit)
    shutil.copy("edited.jsonl", "r.jsonl")
    with pytest.raises(cftokens.InputError, match="made from another run"):
        cftokens.counterfactual("r.jsonl", output="o.jsonl", temperature=1)


def test_the_counterfactual_of_runs_that_were_joined_resumes(folders):
    for name in "ab":
        cftokens.run([{"id": name, "prompt": "Hi"}], folders[name], output=f"{name}.jsonl", samples=2, **SHORT)
    Path("r.jsonl").write_bytes(Path("a.jsonl").read_bytes() + Path("b.jsonl").read_bytes())
    cftokens.counterfactual("r.jsonl", output="o.jsonl")
    drop_last_row("o.jsonl")
    assert cftokens.counterfactual("r.jsonl", output="o.jsonl").generated == 1
    assert cftokens.compare("r.jsonl", "o.jsonl").identical == 1


@pytest.mark.parametrize("wrong", ["{b}", "{a}:4bit", toys.perturbed()], ids=["name", "variant", "object"])
def test_nothing_is_pruned_for_the_wrong_model(folders, wrong):
    cftokens.run(PROMPTS, folders["a"], output="r.jsonl", **SHORT)
    before, wrong = Path("r.jsonl").read_bytes(), wrong.format(**folders) if isinstance(wrong, str) else wrong
    with pytest.raises(cftokens.InputError, match="differs"):
        cftokens.run(["Other"], wrong, output="r.jsonl", prune=True, **SHORT)
    assert Path("r.jsonl").read_bytes() == before and not Path("r.jsonl.pruned").exists()


@pytest.mark.parametrize("column", ["system", "opening"])
def test_a_row_is_pruned_whichever_of_its_cells_has_changed(model, column):
    records = [{"prompt": prompt, "system": "Be brief.", "opening": "Well"} for prompt in PROMPTS]
    job = {"output": "r.jsonl", "prefill": "{opening}", **SHORT}
    cftokens.run(records, model, **job)
    records[1][column] = "Other"
    assert cftokens.run(records, model, prune=True, **job).generated == 1
    assert [row.id for row in cftokens.read_run("r.jsonl.pruned")] == [1]
    with pytest.raises(cftokens.InputError, match="another `system`"):
        cftokens.run(records, model, prune=True, system="For all.", **job)


def test_a_run_does_not_keep_its_model_alive(folders):
    model = cftokens.load(shutil.copytree(folders["a"], "m"))
    alive = weakref.ref(model)
    gc.disable()
    try:
        cftokens.run(PROMPTS, model, output="r.jsonl", **SHORT)
        del model
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "option", ["vocab_dir", "cache_dir", "device", "dtype", "prompt_column", "choices_column", "columns", "output"]
)
def test_an_option_of_the_wrong_type_is_an_input_error(folders, option):
    with pytest.raises(cftokens.InputError):
        cftokens.run([{"prompt": "Hi"}], folders["a"], **{"output": "r.jsonl", option: 3})


def test_an_answer_of_any_size_is_scored_and_stored(cli):
    Path("p.jsonl").write_text(f'{{"prompt": "Hi", "answer": {10**20}, "weight": {10**30}}}')
    for scoring in ("--scorer number", "--judge-model a"):
        done = cli(f"eval p.jsonl --models a b {scoring} --samples 2 --max-new-tokens 4 -o e --html e.html --json")
        assert done.json[0]["prompts"] == 1


def test_backend_options_for_a_model_object_get_a_warning(model):
    for given in (toys.tiny(), model):
        with pytest.warns(UserWarning, match="`backend_options` is for vLLM, llama.cpp and servers"):
            cftokens.generate("Hi", given, backend_options={"n_ctx": 8}, max_new_tokens=1)
