import gc
import io
import json
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toys
import transformers

import cftokens
from cftokens.backends.transformers.cpu.machine_code import entry_address
from cftokens.base import hashes
from cftokens.cli import main

torch.set_num_threads(1)  # tiny models only lose by threads
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a job that runs in the background
transformers.utils.logging.disable_progress_bar()


def pytest_collection_finish():
    entry_address()  # or the first test to load a model would be told of the compilation


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Each change of model collects garbage. That is quick if it skips the libraries' million lasting objects."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has a working folder and a runs folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CFTOKENS_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(hashes, "cache_folder", lambda: tmp_path_factory.getbasetemp() / "hashes")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Saved tiny models: `a`, its near copy `b`, and `c`, which has another tokenizer."""
    root = tmp_path_factory.mktemp("models")
    pairs = {"a": toys.tiny(), "b": toys.perturbed(), "c": toys.tiny("mistral", toys.piece_tokenizer())}
    return {name: toys.saved(pair, root / name) for name, pair in pairs.items()}


@pytest.fixture(scope="session")
def model(folders):
    return cftokens.load(folders["a"], device="cpu")


@pytest.fixture
def cli(capsys, monkeypatch, folders):
    """Runs a command line. The aliases a, b and c name the tiny models."""
    Path("vocab").mkdir()
    Path("vocab/models.json").write_text(json.dumps({"aliases": folders, "models": ["a", "c"]}))

    def call(line, *more, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([*line.split(), *more])
        out, err = capsys.readouterr()
        assert exit_.value.code == status, err
        return SimpleNamespace(out=out, err=err, json=[json.loads(x) for x in out.split("\n")[:-1] if "--json" in line])

    return call


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("no chromium on PATH; install it to run the browser tests")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page on which an uncaught error, or a request to another host, fails the test."""
    faults = []
    with browser.new_context(has_touch=True) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: faults.append(route.request.url))
        yield context.new_page()
    assert not faults
