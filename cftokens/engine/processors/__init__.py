"""Logits processors: what a row's own text does to its next logits, such as a penalty.

Every row has processors of its own, so rows with different ones share a batch. They act where logits leave the batch.
Sampling, drafts, replay, hindsight and cross-scoring therefore all see the same distribution.
"""
