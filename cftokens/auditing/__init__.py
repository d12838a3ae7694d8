"""Whether a model could have written texts that come from elsewhere. docs/audits.md has the method."""
