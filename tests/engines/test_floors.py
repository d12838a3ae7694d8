"""The oldest releases of transformers and Numba that the package allows."""

import subprocess
import sys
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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_compiled_step_passes_its_check(family):
    assert isinstance(cftokens.load(saved(family), device="cpu").batch(), StepBatch)


def test_the_kernels_compile_for_arm_and_are_right_with_vectors_of_16():
    """Each needs a compilation, so one serves both."""
    script = """
from cftokens.backends.transformers.cpu import jobs
jobs.LANES, jobs.STRIP = 16, 32
import cftokens, numba
from llvmlite import binding
from cftokens.backends.transformers.cpu import batch, machine_code
machine_code._kept_code = lambda machine, _: machine_code.object_code(machine)
compile = numba.cfunc("void(int64)", error_model="numpy")
built = []
numba.cfunc = lambda *_, **__: lambda function: built[0] if built else built.append(compile(function)) or built[0]
for variant in ("", ":8bit", ":4bit"):
    assert isinstance(cftokens.load("m" + variant, device="cpu").batch(), batch.StepBatch)
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=1)
assert machine_code.object_code(arm)[18] == 183  # ELF's number for that processor
"""
    saved("qwen3")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
