"""The code that Numba compiles. It works on bare addresses, and all the threads of a team run it together."""
