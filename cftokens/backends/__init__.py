"""Models behind one protocol, and the pool that loads them."""
