"""Guessing tokens ahead, and what is done with a guess."""
