"""Runs an unmodified script on hollow tensors, as if the judged card were there."""
