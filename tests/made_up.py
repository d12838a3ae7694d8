"""Evaluations of scores that no model wrote."""

import numpy as np

from cftokens.datasets.items import Item
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.intervals import Scale
from cftokens.evaluation.outcomes import Outcomes
from cftokens.evaluation.summary import summarise


def outcomes_of(*tables, names="abc", markup="", **more):
    """A table of [prompts, samples] for each arm. Each output's text is its score."""
    scores = np.array(tables, dtype=float)
    items = [Item(f"p{n}", f"Prompt {n}{markup}", f"gold {n}") for n in range(scores.shape[1])]
    texts = np.array([f"{score:g}{markup}" for score in scores.flat], dtype=object).reshape(scores.shape)
    given = {"items": items, "texts": texts, "cut_off": np.zeros(scores.shape, dtype=bool)}
    given |= {"scale": Scale(scores), "doubts": np.full(scores.shape, None), "clusters": Clusters.of(range(len(items)))}
    given |= more
    return Outcomes(names=list(names)[: len(scores)], scores=scores, **given)


def evaluation_of(*tables, **more):
    return summarise(outcomes_of(*tables, **more), "number", "step")
