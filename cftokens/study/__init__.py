"""Studies: prompt files, resumable runs, scorers and statistics."""
