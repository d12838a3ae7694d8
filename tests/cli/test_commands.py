import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import real_tokenizers
import toys
import typer
from huggingface_hub import errors as hub_errors

import cftokens
from cftokens.backends.transformers.cpu.step import Step
from cftokens.base import home
from cftokens.cli import app
from cftokens.cli.options import spread_models
from cftokens.engine.text import Writer

GENERATE = "generate --model a --max-new-tokens 12"


def test_generate_prints_the_text_and_keeps_the_trace(cli):
    done = cli(f"{GENERATE} Hi -o out/t.json")
    trace = cftokens.Trace.load("last")
    assert done.out == trace.text + "\n" and str(home.newest()) in done.err
    assert cftokens.Trace.load("out/t.json") == trace


def test_every_way_to_give_a_prompt_gives_the_same_text(cli):
    Path("p.txt").write_bytes("Hi\r\n".encode("utf-16"))
    Path("m.json").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    ways = ["Hi", "--prompt-file p.txt", "--messages m.json", ""]
    texts = {cli(f"{GENERATE} {way}", stdin="Hi\n").out for way in ways}
    assert texts == {cli("generate --model_name a --user Hi --max_length 12 --vocab_dir vocab --cache_dir c").out}


def test_a_counterfactual_without_a_prompt_takes_the_newest_trace(cli):
    (trace,) = cli(f"{GENERATE} Hi --seed 7 --top-k 9 --json").json
    done = cli("counterfactual --from b --to c --json")
    (pair,) = done.json
    assert "newest trace" in done.err
    for side, name in (("factual", "b"), ("counterfactual", "c")):
        assert pair[side]["model"]["label"] == name
        assert (pair[side]["prompt"], pair[side]["settings"]) == (trace["prompt"], trace["settings"])


def test_a_plain_option_sets_both_worlds_and_its_twin_the_second(cli):
    line = "counterfactual Hi --from a --max-new-tokens 6 --system S --top-k 5 --json"
    (pair,) = cli(f"{line} --to-top-k 6 --to-seed 1 --to-prompt Ho").json
    a, b = pair["factual"], pair["counterfactual"]
    assert [(t["settings"]["top_k"], t["seed"]) for t in (a, b)] == [(5, 42), (6, 1)]
    assert [message["content"] for message in b["prompt"]["messages"]] == ["S", "Ho"]
    assert cli(f"{line} --to-draft b --lookahead 2").json[0]["first_divergence"] is None
    (pair,) = cli(f"{line} --to-decoder power --alpha 2 --log moves.csv").json
    assert pair["counterfactual"]["settings"]["alpha"] == 2 and Path("moves.csv").read_text().count("\n") == 9


def test_quantize_sets_both_worlds_unless_the_second_has_its_own(cli):
    for to, expected in (("b", "4bit"), ("b:8bit", "8bit")):
        (pair,) = cli(f"counterfactual Hi --from a --to {to} --quantize 4 --max-new-tokens 2 --json").json
        assert [pair[side]["model"]["quantization"] for side in ("factual", "counterfactual")] == ["4bit", expected]


def test_an_output_never_replaces_an_input_or_a_run(cli):
    cli(f"{GENERATE} Hi -o t.json")
    cli("run - --model a --max-new-tokens 2 -o r.jsonl", stdin="Hi")
    assert "an input" in cli("noise t.json -o t.json", status=2).err
    assert "a run" in cli(f"{GENERATE} Hi -o r.jsonl", status=2).err


def test_samples_of_an_observed_text(cli):
    line = "counterfactual Hi --observed Maeve --from a --to b --samples 3 --max-new-tokens 9"
    pairs = cli(f"{line} --json").json
    assert [(p["factual"]["text"], p["counterfactual"]["seed"]) for p in pairs] == [("Maeve", n) for n in (42, 43, 44)]
    assert "of 3 comparisons" in cli(f"{line} --html page.html").out
    assert "was given, not generated" in Path("page.html").read_text("utf-8")


def test_the_terminal_marks_differences_and_obeys_no_text(cli):
    out = cli(
        "counterfactual Hi --from a --max-new-tokens 40 --replace", "Lyra", "Maeve", "--observed", "[red]\x1b[2J Lyra"
    ).out
    assert "[red]\\x1b[2J [-Lyra-]" in out and "{+Maeve" in out and "\x1b" not in out
    assert "“ Lyra” became" in out and "forced" in out


def test_replay_exits_with_3_when_it_differs(cli):
    cli(f"{GENERATE} Hi")
    (same,) = cli("replay last --json").json
    assert (same["tokens"], same["agreement"], same["first_mismatch"]) == (12, 1, None)
    assert "did not reproduce" in cli("replay last --model c", status=3).out


def test_vocabulary_noise_run_and_eval(cli):
    assert list(cli("build-vocab --json").json[0]["vocab_length"]) == ["a", "c"]
    assert "joint vocabulary has" in cli("build-vocab --models b,c a").out
    cli(f"{GENERATE} Hi")
    assert cli("noise last -o n.safetensors --json").json[0]["steps"] == 12
    assert "4 of 4 rows" in cli("run - --model a --samples 2 --max-new-tokens 5 -o r.jsonl", stdin="Hi\nHo\n").out
    assert "identical in 100%" in cli("compare r.jsonl r.jsonl").out
    assert "0 of 4 traces differ" in cli("replay r.jsonl").out
    line = "eval - --models a b --samples 3 --max-new-tokens 5 --scorer length -o e"
    assert "no clear difference between a and b" in cli(f"{line} --html e.html", stdin="Hi\nHo\n").out
    assert {"a", "b", "difference", "ci", "variance_ratio"} < cli(f"{line} --json", stdin="Hi\nHo\n").json[0]["pairs"][
        0
    ].keys()


def test_llama_to_mistral_across_the_real_vocabularies(cli):
    pairs = {
        "llama": toys.tiny("llama", real_tokenizers.llama()),
        "mistral": toys.tiny("mistral", real_tokenizers.mistral()),
    }
    for network, _ in pairs.values():
        network.lm_head.weight.data /= 100  # both near uniform, so the noise decides
    aliases = {name: toys.saved(pair, f"models/{name}") for name, pair in pairs.items()}
    Path("vocab/models.json").write_text(json.dumps({"aliases": aliases}))
    (pair,) = cli("counterfactual --from llama --to mistral --max-new-tokens 80 --json", stdin="Tell me a story.").json
    steps = zip(pair["factual"]["steps"], pair["counterfactual"]["steps"], strict=True)
    met = [(a, b) for a, b in steps if a["text"] == b["text"] != ""]
    # They share 29,110 of 131,000 entries, so about 18 steps should agree. By chance, none would.
    assert len(met) >= 10 and all(a["noise"] == b["noise"] for a, b in met)
    assert cli("replay last --json").json[0]["agreement"] == 1


def test_ctrl_c_keeps_the_partial_trace(cli, monkeypatch):
    def unsent_text(self):
        if len(self.steps) == 3:
            raise KeyboardInterrupt
        return ""

    monkeypatch.setattr(Writer, "unsent_text", unsent_text)
    assert "Interrupted" in cli(f"{GENERATE} Hi -o t.json", status=130).err
    assert len(cftokens.Trace.load("t.json").token_ids) == len(cftokens.Trace.load("last").token_ids) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --model a", "no prompt"),
        ("generate Hi --user Ho", "both give the prompt"),
        ("generate Hi --model a --quantize 3", "0, 4 or 8"),
        ("generate Hi --model a --draft b --lookahead many", "--lookahead"),
        ("generate Hi --model a -o vocab", "is a folder"),
        ("generate Hi --model ./nothing", "no model folder"),
        ("replay last", "no last trace"),
        ("replay vocab/models.json", "not a trace"),
        ("compare vocab/models.json", "two or more"),
        ("counterfactual Hi --trace last", "--to-prompt"),
        ("counterfactual Hi --from a --to a:5bit", "variant"),
        ("counterfactual Hi --from a --max-new-tokens 3 --replace Zebra Yak", "not in the generated text"),
        ("run missing.csv -o r.jsonl", "Cannot read"),
        ("run - -o r.jsonl --shard 3/2", "--shard"),
        ("eval - --models a b -o e --max-drop 0.1", "--scorer"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, line, message):
    done = cli(line, status=2)
    assert message in done.err.splitlines()[-1] and not done.out


def hub_error(kind, status):
    return kind("No", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (hub_error(hub_errors.GatedRepoError, 403), 2, "is gated: request access"),
        (hub_error(hub_errors.RepositoryNotFoundError, 404), 2, "open model such as smol"),
        (hub_errors.LocalEntryNotFoundError("No"), 1, "cannot be reached"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(cli, monkeypatch, error, status, message):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    assert message in cli("generate Hi --model llama", status=status).err


def test_models_may_be_listed_three_ways():
    for ways in ("--models a b --json", "--models a,b --json", "--models a --models=b --json"):
        assert spread_models(ways.split()) == ["--models=a", "--models=b", "--json"]


def test_help_and_compare_import_no_torch(cli):
    cli(f"{GENERATE} Hi")
    for line in ("--help", "generate --help", "compare last last --html page.html"):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "cftokens", *line.split()], capture_output=True
        )
        assert done.returncode == 0 and b"typer" in done.stderr and b"torch" not in done.stderr


def test_sigterm_keeps_what_ctrl_c_keeps(cli, monkeypatch):
    def unsent_text(self):
        if len(self.steps) == 3:
            signal.raise_signal(signal.SIGTERM)
        return ""

    monkeypatch.setattr(Writer, "unsent_text", unsent_text)
    cli(f"{GENERATE} Hi -o t.json", status=130)
    assert len(cftokens.Trace.load("t.json").token_ids) == len(cftokens.Trace.load("last").token_ids) == 3


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"{GENERATE} Hi -o kept", 130),
        (f"{GENERATE} Hi --json -o kept", 0),
        ("counterfactual Hi --from a --max-new-tokens 3 --html kept", 0),
        ("eval - --models a b --samples 1 --max-new-tokens 2 --scorer length -o e --html kept", 0),
    ],
)
def test_a_closed_pipe_loses_no_file(cli, monkeypatch, line, status):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        cli(line, stdin="Hi\n", status=status)
    assert Path("kept").stat().st_size


def test_no_output_replaces_the_prompt_or_another_output(cli):
    Path("p.txt").write_text("Hi")
    for line in (
        "generate --prompt-file p.txt -o",
        "counterfactual --prompt-file p.txt --html",
        "generate --messages p.txt -o",
        "generate Hi --draft ngram:p.txt -o",
    ):
        assert "an input" in cli(f"{line} ./p.txt", status=2).err
    assert "Two outputs" in cli("counterfactual Hi -o x --html x", status=2).err
    assert Path("p.txt").read_text() == "Hi"


def test_a_list_of_models_keeps_a_folders_commas_and_ends_at_a_file():
    Path("lr=1e-4,bs=8").mkdir()
    assert spread_models(["--models", "a,./lr=1e-4,bs=8:4bit,b", "lr=1e-4,bs=8", "p.jsonl"]) == [
        *(f"--models={name}" for name in ("a", "./lr=1e-4,bs=8:4bit", "b", "lr=1e-4,bs=8")),
        "p.jsonl",
    ]


def test_an_unknown_key_in_the_models_file_is_named(cli, folders):
    Path("vocab/models.json").write_text('{"alias": {"x": "y"}}')
    assert '"alias", which is ignored' in cli("generate Hi --max-new-tokens 1 --model", folders["a"]).err


@pytest.mark.parametrize("more", ["--to b", "--coupling clock --observed Lyra --replace y e --to-temperature 1"])
def test_samples_are_one_batch_and_each_is_its_seeds_own(cli, monkeypatch, more):
    line, heights, forward = f"counterfactual Hi --from a --max-new-tokens 8 --json {more}", [], Step.logits
    alone = [cli(f"{line} --seed {seed}").json[0] for seed in (42, 43, 44)]
    monkeypatch.setattr(Step, "logits", lambda *given: heights.append(len(given[1])) or forward(*given))
    for one, other in zip(cli(f"{line} --samples 3").json, alone, strict=True):
        assert all(one[side]["token_ids"] == other[side]["token_ids"] for side in ("factual", "counterfactual"))
    assert heights[-1] == 3


def test_replay_says_when_nothing_was_checked(cli):
    cli("counterfactual Hi --from a --observed Lyra --hold-until Lyra --max-new-tokens 1")
    assert "Nothing was checked" in cli("replay last").out


def test_traces_are_listed_searched_shown_and_deleted(cli):
    assert "no traces yet" in cli("traces").err
    cli(f"{GENERATE} --system S", "About \x1b[31mthe sea")
    cli("counterfactual --trace last --to b --to-temperature 1")
    home.new_path().write_text("{")
    Path(old := home.folder() / "20200101-000000-000000-abcd.json").write_text(
        json.dumps(cli(f"{GENERATE} Hi --json").json[0], indent=1)
    )
    _, changed, first, oldest = cli("traces list --json").json[0]
    assert changed["changes"] == ["model a → b", "temperature 0.7 → 1.0"] and oldest["path"] == str(old)
    lines = cli("traces --search SEA").out.splitlines()
    assert [line.split()[0] for line in lines] == [changed["id"], first["id"]] and "\x1b" not in lines[0]
    assert cli("traces show 2020 --json").json[0]["text"] == oldest["text"]
    assert "What was changed: model a → b" in cli(f"traces show {changed['id'][:-3]}").out
    assert "reproduced" in cli("replay 2020").out and "identical" in cli("compare 2020 2020").out
    assert "5 traces have ids" in cli("traces delete 2", status=2).err
    assert "left alone" in cli("traces delete vocab/models.json", status=2).err
    cli("traces delete 2020")
    assert not old.exists() and "No file or stored trace" in cli("replay 2020", status=2).err


def test_listing_traces_needs_no_torch():
    code = "import sys, cftokens.cli\ntry: cftokens.cli.main(['traces'])\nfinally: print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_fits_two_screens_and_help_all_has_the_rest(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "100")
    lines = [line for line in cli(f"{command} --help").out.splitlines() if line.strip()]
    assert len(lines) <= 48 and any(f"Example: cftokens {command}" in line for line in lines[:6])
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    every, options = cli(f"{command} --help-all").out, typer.main.get_command(app).commands[command].params
    assert all(one.opts[0] in every for one in options if one.opts[0].startswith("--"))
    assert not [line for line in lines if "<bool>" in line or "…" in line]


def test_the_shell_completes_the_options_that_help_leaves_out(cli, monkeypatch):
    asked = {"_CFTOKENS_COMPLETE": "complete_bash", "COMP_WORDS": "cftokens eval --max-k", "COMP_CWORD": "2"}
    for name, value in asked.items():
        monkeypatch.setenv(name, value)
    assert cli("").out.split() == ["--max-kl"]


def test_traces_are_deleted_by_their_age(cli):
    cli(f"{GENERATE} Hi")
    (new,) = home.stored()
    old = new.with_name("20200101" + new.name[8:])
    old.write_bytes(new.read_bytes())
    assert "as in 2026" in cli("traces delete --before yesterday", status=2).err
    assert "--search" in cli("traces delete --before 2021-01-01 --search Hi", status=2).err
    assert cli("traces delete --before 2021-01-01 --json").json == [{"deleted": [old.stem]}]
    assert home.stored() == [new]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("log.json", b'{"a": 1}\n{"a": 2}\n', "holds JSON Lines"),
        ("scores.csv", b"id,score\n1,1\n", "not a JSON file"),
        ("log.eval", b"PK\x03\x04\0\0\xff", "zip file"),
    ],
)
def test_a_sound_file_of_another_kind_is_not_called_damaged(cli, name, content, said):
    Path(name).write_bytes(content)
    assert said in cli("traces show", name, status=2).err


def test_half_an_adapter_is_named(cli, folders):
    import peft

    peft.LoraConfig(base_model_name_or_path=folders["a"], target_modules=["q_proj"]).save_pretrained("half")
    assert "lacks adapter_model" in cli("generate Hi --model ./half", status=2).err


def test_pythons_counterfactual_takes_the_commands_names(model):
    trace = cftokens.generate("Hi", model, max_new_tokens=2)
    other = cftokens.counterfactual(trace, to_seed=7, to_temperature=1, to_prompt="Ho").counterfactual
    assert (other.seed, other.settings.temperature, other.prompt.question) == (7, 1, "Ho")
