"""Each vendor's rules, and the readers that run in worker processes. Nothing here imports the rest of gpuprobe.

A worker stays resident for months and starts before every preflight, so readers load little. Their readings are plain
dicts, keyed like the fields of `Device`, which the parent checks.
"""
