"""Transformers, sized from their config alone."""
