"""GGUF files, run by llama.cpp. Only `files` can be imported without llama-cpp-python."""
