"""A race on the likeliest tokens alone either waits for more, or ends as the whole race does."""

import random

import pytest
import torch
import toys

import cftokens
from cftokens.options.settings import Settings
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.partial_race import TOLERANCE, PartialRace
from cftokens.sampling.race import Sampler


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.3},
        {"temperature": 0.7},
        {"temperature": 1},
        {"temperature": 1.6},
        {"top_k": 5},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.8, "min_p": 0.01},
    ],
)
def test_what_it_settles_is_what_the_whole_race_gives(options):
    columns = cftokens.load(toys.tiny(tokenizer=toys.piece_tokenizer())).columns  # it has twins
    sampler, choose = Sampler(columns, Settings(**options)), random.Random(0)
    generator = torch.Generator().manual_seed(0)
    settled_early = 0
    for seed in range(150):
        raw = (choose.choice([1, 3, 6]) * torch.randn(columns.width, generator=generator)).double().log_softmax(0)
        draws = torch.rand(columns.width, generator=generator)
        shift = choose.choice([0 * draws, 2.0 * (draws < 0.1), -2.0 * (draws < 0.1), (draws < 0.3).log()])
        noise = StepCoupling(seed, columns.keys)
        (whole,) = sampler.sample((raw + shift)[None], [noise], [0])
        given = choose.randrange(columns.width)
        (forced,) = sampler.force((raw + shift)[None], [given], [0])
        for count in (2, 8, 40, 150, columns.width):
            values, ids = raw.topk(count)
            seen = dict(zip(ids.tolist(), values.tolist(), strict=True))
            race = PartialRace(sampler, seen, float(values[-1]), shift.add)
            step, other = race.winner(noise, 0), race.forced(given, 0)
            assert (step and other) or count < columns.width
            if step:
                settled_early += count < columns.width
                assert step.token_id == whole.token_id
                assert step.logprob == pytest.approx(whole.logprob, abs=2 * TOLERANCE)
            if other:
                assert other.logprob == (forced.logprob and pytest.approx(forced.logprob, abs=2 * TOLERANCE))
    assert settled_early > 10
