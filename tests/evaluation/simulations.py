"""Many simulated studies at once. Arrays are [studies, prompts, samples], and the second arm's true drop is DROP.

Each prompt has two texts, a right and a wrong one. So a prompt is just the chance that each arm gives the right one.
"""

import numpy as np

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


DAMAGES = [all_shift_alike, a_few_break, rare_branch]


def drawn(chance, p, q, samples):
    """Both arms' scores on shared noise, and the weights of cross-scoring."""
    noise = chance.random((*p.shape[:-1], samples))
    a, b = 1.0 * (noise < p), 1.0 * (noise < q)
    with np.errstate(invalid="ignore"):  # a text that neither arm can write
        if_right, if_wrong = (q - p) / (q + p), (p - q) / (2 - p - q)
    return a, b, np.stack([np.where(scores, if_right, if_wrong) for scores in (a, b)])
