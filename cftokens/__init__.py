"""Counterfactual token generation."""
