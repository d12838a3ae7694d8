"""The options that several commands share: a model's name, sampling, edits and programs."""
