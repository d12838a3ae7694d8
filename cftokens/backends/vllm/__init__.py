"""Models run by vLLM, with our race inside its sampler. Only `files` and `options` can be imported without vllm."""
