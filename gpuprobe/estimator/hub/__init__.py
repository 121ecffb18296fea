"""A model's files: in a folder, in the Hugging Face cache, or on the hub. Whole weights are never fetched."""
