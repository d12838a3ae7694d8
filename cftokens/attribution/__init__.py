"""Finding what made the difference to a score."""
