"""A Hugging Face model as an engine holds it: its weights, and the cache of each layer."""
