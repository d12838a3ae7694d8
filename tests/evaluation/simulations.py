"""Many simulated studies at once, through the gate's own estimator. Arrays are [studies, prompts, samples].

Each prompt has two texts, a right and a wrong one. So a prompt is just the chance that each arm gives the right one.
A damage gives those chances for both arms, and each study's limit lies just below its true drop.

Run as a script, this prints the table of wrong passes in docs/gates.md.
"""

import itertools

import numpy as np

from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.evidence import bounding_changes
from cftokens.evaluation.intervals import ALPHA, Scale
from cftokens.evaluation.rounds import Round, planned_rounds
from cftokens.evaluation.selection import Selection

LIMIT = 0.05
DROP = 0.0505


def all_shift_alike(chance, shape):
    p = chance.uniform(0.3, 0.9, shape)
    return p, p - DROP


def a_few_break(chance, shape):
    """Some prompts go from always right to always wrong, and the others do not move."""
    is_broken = chance.random(shape) < DROP
    p = np.where(is_broken, 1, chance.choice([0.5, 1.0], shape, p=[0.1, 0.9]))
    return p, np.where(is_broken, 0, p)


def rare_branch(chance, shape):
    """The first arm is always right. The second now and then writes a text that the first never would."""
    return np.ones(shape), np.full(shape, 1 - DROP)


def a_few_differ_much(chance, shape):
    is_hit = chance.random(shape) < DROP / 0.4
    p = np.where(is_hit, 0.7, chance.uniform(0.5, 1, shape))
    return p, np.where(is_hit, 0.3, p)


def opposite_directions(chance, shape):
    """Every prompt moves by 0.4, and a few more move down than up."""
    falls = chance.random(shape) < 0.5 + DROP / 0.8
    return np.where(falls, 0.7, 0.3), np.where(falls, 0.3, 0.7)


DAMAGES = [all_shift_alike, a_few_break, rare_branch, a_few_differ_much, opposite_directions]


def each_once(prompts):
    return np.arange(prompts)


def each_five_times(prompts):
    return np.arange(prompts) // 5 * 5


def a_few_many_times(prompts):
    """Four prompts make up a fifth of the file."""
    numbers, size = np.arange(prompts), max(prompts // 20, 1)
    return np.where(numbers < 4 * size, numbers // size * size, numbers)


#: Each gives, for every record of a file, the number of the first record that has its prompt.
REPEATS = [each_once, each_five_times, a_few_many_times]


def drawn(chance, p, q, samples):
    """Both arms' scores on shared noise, and the weights of cross-scoring."""
    noise = chance.random((*p.shape[:-1], samples))
    a, b = 1.0 * (noise < p), 1.0 * (noise < q)
    with np.errstate(invalid="ignore"):  # a text that neither arm can write
        if_right, if_wrong = (q - p) / (q + p), (p - q) / (2 - p - q)
    return a, b, np.stack([np.where(scores, if_right, if_wrong) for scores in (a, b)])


def passes(a, b, weights, rounds, clusters, limits, unknown=None):
    """The share of studies that pass after some round, by (is cross-scored, is fixed). `limits` has one for each."""
    scores, scale = np.stack([a, b]), Scale(np.zeros((2, 1)))
    unknown = np.zeros(scores.shape, dtype=bool) if unknown is None else unknown
    passed = dict.fromkeys(itertools.product((False, True), repeat=2), False)
    for round, is_crossed in itertools.product(rounds, (False, True)):
        prompts = list(round.selection.prompts)
        so_far = (..., prompts, slice(round.selection.samples))
        own_weights = weights[so_far] if is_crossed else None
        at_worst, _ = bounding_changes(scores[so_far], own_weights, unknown[so_far], 0 * unknown[so_far], span=1)
        estimate = scale.difference(at_worst, (0, 1), clusters=clusters.drawn(prompts))
        for is_fixed in (False, True):
            margin = estimate.margin(round.alpha, is_fixed and round.has_every_prompt)
            passed[is_crossed, is_fixed] |= estimate.mean - margin >= -limits[is_fixed]
    return {design: float(np.mean(found)) for design, found in passed.items()}


def rounds_of(labels, samples, is_sequential, seed=0):
    if is_sequential:
        return planned_rounds(range(len(labels)), seed, 1, samples, labels)
    return [Round(Selection(range(len(labels)), samples), ALPHA, has_every_prompt=True)]


def wrong_passes(damage, prompts, samples, is_sequential, studies, repeats=each_once, counts_clusters=True):
    chance, labels = np.random.default_rng(0), repeats(prompts)
    p, q = (chances[:, labels] for chances in damage(chance, (studies, prompts, 1)))
    limits = {False: LIMIT, True: (p - q).mean(axis=(1, 2)) - 0.0005}
    labels = labels if counts_clusters else each_once(prompts)
    rounds = rounds_of(labels, samples, is_sequential)
    return passes(*drawn(chance, p, q, samples), rounds, Clusters.of(labels), limits)


if __name__ == "__main__":
    for damage, repeats in itertools.product(DAMAGES, REPEATS):
        worst = {}
        for is_sequential in (False, True):
            sizes = itertools.product((10, 75, 300, 1319), (1, 2, 4, 10))
            found = (
                wrong_passes(damage, n, k, is_sequential, 500 if n * k > 1000 else 2000, repeats) for n, k in sizes
            )
            worst[is_sequential] = max(max(shares.values()) for shares in found)
        print(f"| {damage.__name__} | {repeats.__name__} | {worst[False]:.1%} | {worst[True]:.1%} |", flush=True)
