"""A model in JSON, with errors that point at a layer's line."""

from __future__ import annotations

import json
import re
from typing import Any

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.model import about
from gpuprobe.estimator.graph.shapes import LayerError


class JsonFile:
    def __init__(self, text: str, file: object) -> None:
        self.text = text
        self.file = file
        try:
            self.document: Any = json.loads(text)
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            problem = "the JSON ends early; the file is cut short" if cut else f"is not valid JSON: {error.msg}"
            raise InputError(problem, file=file, line=error.lineno) from None
        except (ValueError, RecursionError):
            raise InputError("is nested too deeply, or holds an endless number", file=file) from None

    def error(self, name: object, error: LayerError) -> InputError:
        """The parser keeps no positions, so this finds the layer by its name."""
        spellings = "|".join(re.escape(json.dumps(name, ensure_ascii=escaped)) for escaped in (True, False))
        found = re.search(rf'"name"\s*:\s*(?:{spellings})', self.text)
        line = self.text.count("\n", 0, found.start()) + 1 if found else None
        return InputError(about(name, error), file=self.file, line=line)
