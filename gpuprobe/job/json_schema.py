"""The job file's JSON Schema, for editors. `python -m gpuprobe.job.json_schema` prints it."""

from __future__ import annotations

import json

from gpuprobe.job.schema import KEYS, Json, Key, object_schema


def job_schema() -> Json:
    keys = {"$schema": Key(str, {"type": "string"})} | KEYS
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpuprobe job",
        **object_schema("A job for gpuprobe preflight, estimate and run.", keys),
        "anyOf": [{"required": [key]} for key in ("memory", "model", "from", "command")],
    }


if __name__ == "__main__":
    print(json.dumps(job_schema(), indent=2))
