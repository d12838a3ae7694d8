"""Comparing arms on many prompts: the study, cross-scoring, statistics and gates."""
