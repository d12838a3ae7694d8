"""Couplings, one a file. A file's name is a value of --coupling, and its `COUPLING` is the class."""
