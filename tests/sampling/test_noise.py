import hashlib
import math
import random
import re
from pathlib import Path

import pytest
import torch
from scipy import stats

from cftokens.runs.seeds import sample_seed
from cftokens.sampling import noise
from cftokens.sampling.couplings.clock import ClockCoupling
from cftokens.sampling.shortlist import Shortlist
from cftokens.text import entries

KEYS = torch.tensor([entries.key(entries.text(b"%d" % number)) for number in range(20_000)])
GOLDEN = [
    (42, "token", 0, b"t the", 0.3848348262305782),
    (42, "token", 1, b"e", 0.7840002806636405),
    (2**64 - 1, "accept", 2**31, b"c<s>", 0.7885098489164198),
]


def draws(seed=1, stream="token", index=0, keys=KEYS):
    return noise.uniforms([noise.row_key(seed, stream, index)], keys)[0]


@pytest.mark.parametrize(("seed", "stream", "index", "entry", "value"), GOLDEN)
def test_golden_values(seed, stream, index, entry, value):
    key = entries.key(entry)
    assert noise.uniform(seed, stream, index, key) == value
    assert draws(seed, stream, index, torch.tensor([key])).item() == value


def test_golden_row_and_sample_seed():
    assert hashlib.sha256(draws(7, "token", 3).numpy().tobytes()).hexdigest()[:16] == "af8bd4543dcc569d"
    assert sample_seed(42, "q1", 3) == 2136962426232918


def test_the_documented_specification_is_the_function():
    page = (Path(__file__).parents[2] / "docs/causal-model.md").read_text(encoding="utf-8")
    specification = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], specification)
    chance = random.Random(0)
    for _ in range(200):
        seed, index, entry = chance.getrandbits(64), chance.getrandbits(20), entries.text(chance.randbytes(3))
        ours = draws(seed, "token", index, torch.tensor([entries.key(entry)])).item()
        assert specification["uniform"](seed, "token", index, entry) == ours


def test_the_mixer_is_splitmix64():
    """Its first output from the state 0 is a published value."""
    (value,) = noise.uniforms([0], torch.tensor([0x9E3779B97F4A7C15 - 2**64]))[0].tolist()
    assert value == ((0xE220A8397B1DCDAF >> 12) + 0.5) / 2**52


def test_the_extreme_words_give_finite_noise_with_deep_tails():
    def unmixed(word):
        for shift, multiplier in ((31, 1), (27, 0x94D049BB133111EB), (30, 0xBF58476D1CE4E5B9)):
            word = word * pow(multiplier, -1, 2**64) % 2**64
            word ^= word >> shift ^ word >> 2 * shift
        return word - 2**64 * (word >= 2**63)

    keys = torch.tensor([unmixed(0), unmixed(2**64 - 1)])
    assert noise.uniforms([0], keys)[0].tolist() == [2**-53, 1 - 2**-53]
    assert (-noise.exponentials([0], keys).log())[0].tolist() == pytest.approx([-3.604, 36.737], abs=1e-3)


def test_noise_is_gumbel():
    assert stats.kstest(-(-draws().log()).log(), "gumbel_r").pvalue > 0.01


@pytest.mark.parametrize(
    "neighbour",
    [{"seed": 2}, {"seed": 1 + 2**32}, {"index": 1}, {"stream": "draft"}, {"keys": KEYS.roll(1)}, {"keys": KEYS ^ 1}],
)
def test_neighbours_are_uncorrelated(neighbour):
    assert abs(stats.pearsonr(draws(), draws(**neighbour)).statistic) < 4 / math.sqrt(len(KEYS))


def test_one_entry_is_uniform_over_seeds_and_over_steps():
    assert stats.kstest([noise.uniform(seed, "token", 0, 5) for seed in range(5000)], "uniform").pvalue > 0.01
    assert stats.kstest([noise.uniform(0, "token", index, 5) for index in range(5000)], "uniform").pvalue > 0.01


def test_noise_does_not_depend_on_where_an_entry_stands():
    order = torch.randperm(len(KEYS), generator=torch.Generator().manual_seed(0))[:777]
    assert torch.equal(draws(keys=KEYS[order]), draws()[order])


def test_long_running_clocks_stay_exponential():
    coupling, p = ClockCoupling(3, KEYS[:2000]), torch.linspace(0, 9, 2000, dtype=torch.float64).softmax(0)
    times = []
    for _ in range(10_000):
        time, winner = (coupling.remaining / p).min(0)
        coupling.advance(p, int(winner), float(time))
        times.append(float(time))
    assert stats.kstest(times[5000:], "expon").pvalue > 0.01
    assert stats.kstest(coupling.remaining, "expon").pvalue > 0.01


def test_clocks_survive_a_model_that_lacks_them():
    coupling = ClockCoupling(3, KEYS[:10])
    coupling.advance(torch.full((10,), 0.1, dtype=torch.float64), 2, 0.01)
    assert torch.equal(coupling.onto(KEYS[5:20]).onto(KEYS[:10]).remaining, coupling.remaining)


@pytest.mark.parametrize("size", [1, 3, 700, 20_000])
@pytest.mark.parametrize(("spread", "kept"), [(0, None), (1, None), (8, None), (40, None), (2, 4), (2, 300)])
def test_the_shortlist_gives_the_full_race(size, spread, kept):
    keys, rows = KEYS[:size], [noise.row_key(5, "token", index) for index in range(40)]
    p = (spread * torch.randn(40, size, generator=torch.Generator().manual_seed(size)).double()).softmax(1)
    if kept:
        p[:, :-kept] = 0
    clocks = noise.exponentials(rows, keys)
    for places in (2, 10):
        scores, expected = (p / clocks).topk(min(places, size))
        columns, found = Shortlist(keys).leaders(p, rows, places)
        assert torch.equal(columns[scores > 0], expected[scores > 0])
        assert not p.gather(1, columns)[scores == 0].any()
        assert torch.allclose(found, clocks.gather(1, columns), rtol=1e-15, atol=0)
