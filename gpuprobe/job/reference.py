"""The table of keys in docs/jobs.md. `python -m gpuprobe.job.reference PAGE` brings a page up to date."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from gpuprobe.job.schema import KEYS, Json

_HEADER = "key | meaning\n---|---\n"


def key_table() -> str:
    return _HEADER + "".join(f"`{name}` | {_meaning(key.json_schema)}\n" for name, key in KEYS.items())


def _meaning(schema: Json) -> str:
    inner = schema.get("items", {})
    names = schema.get("enum") or inner.get("enum") or schema.get("properties") or inner.get("properties")
    description: str = schema["description"]
    return f"{description.removesuffix('.')}: {', '.join(f'`{name}`' for name in names)}." if names else description


def with_key_table(page: str) -> str:
    """The page's text with its table of keys replaced."""
    return re.sub(rf"{re.escape(_HEADER)}(?:.+\n)*", lambda _: key_table(), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_key_table(path.read_text(encoding="utf-8")), encoding="utf-8")
