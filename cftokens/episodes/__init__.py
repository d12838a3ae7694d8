"""Episodes: a user's program, and the calls that it makes.

A `Script` says which program to run, and how to answer each of its calls. A `Host` is the private server that runs
scripts. It gives each an `Execution`, which answers the calls of one `Process` and ends as an `Episode`.
"""
