"""A local web app for walking the tree of counterfactuals of a prompt."""
