"""Decoders: one algorithm a file. Each is a generator that extends rows and yields after every round."""
