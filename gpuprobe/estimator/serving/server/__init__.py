"""What vLLM and SGLang share: both load a Hugging Face model, split it, and give the cache what is left."""
