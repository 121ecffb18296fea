"""Serving engines, sized by arithmetic over a model's weights and the cache of each layer."""
