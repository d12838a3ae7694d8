"""Models run by vLLM, with our race inside its sampler. Only `files` can be imported without vllm."""
