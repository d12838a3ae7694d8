"""Data without torch: settings, prompts, traces, results, errors and files."""
