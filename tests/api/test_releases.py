"""Programs keep working. The files in fixtures/release-N were written by that release, and are never written again."""

import json
from pathlib import Path

import pytest
import releases
import toys

import cftokens

FOLDERS = sorted(Path(__file__).parents[1].glob("fixtures/release-*"))
LOADING = {"device": "cpu", "cache_dir": "c", "vocab_dir": "v", "trust_remote_code": False, "int8_threshold": 0}
FILTERS = {"seed": 1, "temperature": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "coupling": "step"}
PLAIN = FILTERS | {"max_new_tokens": 4, "stop": ["zz"], "decoder": "plain"}
SPECULATIVE = PLAIN | {"decoder": "speculative", "draft": "lookup", "lookahead": 2, "accept": "coupled"}
POWER = {"decoder": "power", "alpha": 2, "block_size": 2, "mcmc_steps": 1, "token_metric": "entropy"}


def promised(release, part):
    return json.loads((release / f"{part}.json").read_bytes())


def test_the_names_that_the_docs_have_shown_are_kept():
    shown = {name for folder in FOLDERS if (folder / "names.json").exists() for name in promised(folder, "names")}
    assert shown and shown <= releases.names()


@pytest.mark.parametrize("settings", [PLAIN, SPECULATIVE, POWER | {"max_new_tokens": 4}])
def test_functions_keep_their_options(folders, settings):
    a, chat, given = folders["a"], {"system": "S", "raw": False}, settings | LOADING
    columns = {"template": "Q: {q}", "id_column": "n", "answer_column": "a"}
    records = [{"q": "Hi", "n": "x", "a": "1"}]
    trace = cftokens.generate("Hi", a, **chat, **given)
    assert {name: trace.to_dict()["settings"][name] for name in settings} == settings
    assert cftokens.counterfactual(trace, **chat, **given).first_divergence is None
    assert cftokens.replay(trace, **LOADING).agreement == 1
    assert cftokens.run(records, a, output="r.jsonl", prompt_column="q", **chat, **given).rows == 1
    assert cftokens.evaluate(records, [a, a], output="e", scorer="exact", samples=1, **columns, **chat, **given).pairs


def test_the_other_functions_keep_their_options(folders):
    model = cftokens.load(folders["a"], **LOADING)
    trace = cftokens.observe("Hi", "the", model, **PLAIN | {"top_k": 0, "top_p": 1, "min_p": 0}, **LOADING)
    assert trace.model == model.info and len(cftokens.export_noise(trace, **LOADING)[0]) == len(trace.steps)
    assert cftokens.build_vocab([folders["a"]], **LOADING)["joint_length"] > 256
    assert callable(cftokens.NoiseProcessor(*toys.tiny(), **FILTERS, **LOADING))
    assert issubclass(cftokens.InputError, cftokens.Error) and issubclass(cftokens.InputError, ValueError)
    assert issubclass(cftokens.Interrupted, KeyboardInterrupt)


def test_results_keep_their_fields():
    now = releases.json_fields()
    for release in FOLDERS:
        for result, old in promised(release, "fields").items():
            assert set(old) - {".stats.reading"} <= set(now[result]), (release.name, result)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_seeds_keep_their_tokens(kind):
    now = releases.tokens(kind)
    for release in FOLDERS:
        assert promised(release, "tokens")[kind].items() <= now.items(), release.name
