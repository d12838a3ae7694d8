"""The tutorial's picture and its three-token example. Its commands run with those of the other pages."""

import runpy

import numpy as np
from doc_commands import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/noise_picture.py"))


def test_the_picture_is_the_one_that_the_script_draws():
    assert (ROOT / "docs/images/noise.svg").read_text(encoding="utf-8") == SCRIPT["picture"]()


def test_the_example_gives_the_chances_of_real_races():
    a, b = np.log(list(SCRIPT["MODELS"].values()))
    noise, other_noise = np.random.default_rng(0).gumbel(size=(2, 200_000, 3))
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for chance, noise_of_b in zip(SCRIPT["chances_of_parting"](), (other_noise, noise), strict=True):
        assert abs(np.mean((a + noise).argmax(1) != (b + noise_of_b).argmax(1)) - chance) < 0.005
        assert f"{chance:.0%} of the time" in page
