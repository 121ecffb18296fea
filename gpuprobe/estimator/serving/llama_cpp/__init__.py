"""llama.cpp and Ollama, sized from the headers of GGUF files.

Paths in this package's comments are in https://github.com/ggml-org/llama.cpp/tree/7d442abf, unless they say otherwise.
"""
