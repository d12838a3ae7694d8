"""A run: a file of rows that can be resumed, and shared between workers."""
