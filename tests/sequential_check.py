"""What a sequential study must do on any backend."""

from unittest import mock

import cftokens


def loads_in_three_rounds(models, checkpoint_class, **options):
    """How often a model is loaded. The rounds must give the figures of the same rows made at once."""
    job = {"scorer": "regex:e", "samples": 4, "max_new_tokens": 3, "fixed_prompts": True, **options}
    prompts = ["Hi", "Go on."]
    with mock.patch.object(checkpoint_class, "load", autospec=True, side_effect=checkpoint_class.load) as load:
        in_rounds = cftokens.evaluate(prompts, models, sequential=True, margin=0.001, output="rounds", **job)
    assert (in_rounds.stopped, in_rounds.samples) == ("exhausted", 4) and in_rounds.pairs[0].cross

    at_once = cftokens.evaluate(prompts, models, output="at-once", **job)
    assert in_rounds.pairs[0].difference == at_once.pairs[0].difference
    assert abs(in_rounds.pairs[0].kl - at_once.pairs[0].kl) < 1e-3
    return load.call_count
