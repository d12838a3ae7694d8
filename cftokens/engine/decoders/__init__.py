"""Decoders, one algorithm a file. A file's name is a value of --decoder.

Its `decode(batch, rows)` takes the rows a round further, yields those that have finished, and goes on. Between
rounds, the scheduler changes `rows` in place. `ONE_AT_A_TIME = True` asks for a batch of its own for each row.
"""
