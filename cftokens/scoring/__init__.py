"""Scorers and judges, and the store of what they have said."""
