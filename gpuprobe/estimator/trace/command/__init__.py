"""Sizes a command by a dry run of its script."""
