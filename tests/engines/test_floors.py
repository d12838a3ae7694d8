"""The oldest releases of transformers and Numba that the package allows."""

import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from api.test_releases import test_seeds_keep_their_tokens  # noqa: F401
from backends.test_cpu import FAMILIES, saved

import cftokens
from cftokens.backends.transformers.cpu.batch import StepBatch


@pytest.mark.parametrize("name", ["transformers", "numba"])
def test_this_is_the_floor(name):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (wanted,) = (one for one in project["dependencies"] if one.startswith(name))
    assert wanted.partition(",")[0] == f"{name}>={version(name).rpartition('.')[0]}"


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "qwen3"])
def test_the_compiled_step_passes_its_check(family):
    assert isinstance(cftokens.load(saved(family), device="cpu").batch(), StepBatch)
