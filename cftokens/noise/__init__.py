"""The sampling noise: a pure function, and the couplings that decide which draw a step uses."""
