"""The noise function, the couplings, the filters and the race that picks a token."""
