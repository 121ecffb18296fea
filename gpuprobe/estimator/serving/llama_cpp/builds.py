"""What llama.cpp does by default, and how it lays out memory, by build number."""

from __future__ import annotations

import glob
import os
import re

from msgspec import Struct

from gpuprobe.job.spec import Job
from gpuprobe.versions import parse_version

# The build that the tests compare with, and that is assumed when none is known.
TESTED_BUILD = 9222
# Builds from before this one, of May 2025, have no windowed cache.
OLDEST_BUILD = 5432
# The one that Ollama 0.33 runs.
OLLAMA_BUILD = 10488
# Later releases are named 1.0.0 and so on, and count as the build after that.
_LEAST_BUILD_NUMBER = 1000


class Build(Struct, frozen=True):
    """Thresholds are approximate: only builds 6191, 6402, 6999, 7423, 7700, 7880 and 9222 were run."""

    number: int = TESTED_BUILD

    @property
    def offloads_by_default(self) -> bool:
        """Every layer goes to the GPU, and flash attention is on, unless flags say otherwise."""
        return self.number >= 6325

    @property
    def chooses_slots(self) -> bool:
        """The server has four slots that share one cache, unless -np is given."""
        return self.number >= 6927

    @property
    def fits_itself(self) -> bool:
        """--fit exists, and the context is the model's own by default."""
        return self.number >= 7410

    @property
    def offloads_output_first(self) -> bool:
        """The output is the first layer that -ngl counts, not the last."""
        return self.number >= 7470

    @property
    def drops_latent_values(self) -> bool:
        """A latent cache has no second copy to serve as values."""
        return self.number >= 7830

    @property
    def limits_outputs(self) -> bool:
        """The server reserves logits for one token a slot (https://github.com/ggml-org/llama.cpp/pull/23861)."""
        return self.number >= 9479

    @property
    def attends_over_mixed_types(self) -> bool:
        """CUDA's flash attention takes keys and values of different types, and 5-bit ones (f5e6915c2)."""
        return self.number > OLLAMA_BUILD

    @property
    def splits_rows(self) -> bool:
        """CUDA has buffers that are split by rows. They are gone by f5e6915c2."""
        return self.number <= TESTED_BUILD

    @property
    def fits_everything(self) -> bool:
        """--fit counts the projector and the draft model, and gives each slot the model's context (f5e6915c2)."""
        return self.number > OLLAMA_BUILD


def find_build(job: Job, program: str | None, image_tag: str | None) -> Build | None:
    """The build that `versions` names, else that of the image's tag or of the installed program. Runs nothing."""
    if (given := job.versions.get("llama.cpp")) is not None:
        if (version := parse_version(given)) is None:
            raise job.error("versions", f"llama.cpp {given[:40]!r} is not a build number such as b{TESTED_BUILD}")
        return Build(version[0] if version[0] >= _LEAST_BUILD_NUMBER else OLLAMA_BUILD + 1)
    names = [image_tag] if image_tag else _installed_names(program) if program else []
    for name in names:
        if found := re.search(r"(?:\bb|llama\.cpp[-/]|libllama\.so\.0\.0\.)(\d{4,5})\b", name):
            return Build(int(found[1]))
    return None


def _installed_names(program: str) -> list[str]:
    """Paths that may hold the build number: the shared library's, conda's record's, and the program's own."""
    path = os.path.realpath(program)
    folder = glob.escape(os.path.dirname(path))
    patterns = ("libllama.so.0.0.*", "../lib/libllama.so.0.0.*", "../conda-meta/llama.cpp-*.json")
    return [*(os.path.basename(found) for each in patterns for found in glob.glob(f"{folder}/{each}")), path]
