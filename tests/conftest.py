import pytest
import torch
import toys
import transformers

import cftokens

torch.set_num_threads(1)  # tiny models only lose by threads
transformers.utils.logging.disable_progress_bar()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Each test has a working folder and a runs folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CFTOKENS_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Saved tiny models: `a`, its near copy `b`, and `c`, which has another tokenizer."""
    root = tmp_path_factory.mktemp("models")
    pairs = {"a": toys.tiny(), "b": toys.perturbed(), "c": toys.tiny("mistral", toys.piece_tokenizer())}
    return {name: toys.saved(pair, root / name) for name, pair in pairs.items()}


@pytest.fixture(scope="session")
def model(folders):
    return cftokens.load(folders["a"], device="cpu")
