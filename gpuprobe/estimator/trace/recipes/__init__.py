"""Dry runs of TRL, axolotl and LLaMA-Factory: of their commands, and of configs that the fast path cannot size."""
