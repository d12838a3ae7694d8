"""What a model gets on CUDA, where a step's cost is the number of kernels that it launches."""
