"""Our own arithmetic on a CPU: float32, straight on the weights as they are stored.

Every sum has one fixed order, so a token's logits have the same bits in any batch, any pass and on any number of
threads. `kernels/` is what Numba compiles, and the other modules are ordinary Python.
"""
