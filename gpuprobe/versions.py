"""Library versions: the one parser, comparisons, and what an interpreter has installed. Standard library only."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

Version = tuple[int, ...]

_RELEASE = re.compile(r"\s*(?:==)?[vb]?(\d{1,9}(?:\.\d{1,9})*)", re.ASCII | re.IGNORECASE)
_DIST_INFO = re.compile(r"([\w.]+)-(\d+(?:\.\d+)*).*?(?:\+cu(\d+)(\d))?\.dist-info")


def parse_version(text: str | None) -> Version | None:
    """The release numbers of a version, padded to three: "2.4+cu121" gives (2, 4, 0), and "b4521" gives (4521, 0, 0).

    A pre-release counts as its release. Returns None for text that does not start with a number.
    """
    match = _RELEASE.match(text or "")
    if not match:
        return None
    numbers = tuple(map(int, match[1].split(".")))
    return numbers + (0,) * (3 - len(numbers))


def is_before(version: str | None, release: Version) -> bool:
    """Whether `version` is known and older than `release`. An unknown version is taken to be a current one."""
    parsed = parse_version(version)
    return parsed is not None and parsed < release


def is_at_least(version: str | None, release: Version) -> bool:
    """Whether `version` is known and is `release` or newer."""
    parsed = parse_version(version)
    return parsed is not None and parsed >= release


def installed_versions(python: str, libraries: Iterable[str]) -> Mapping[str, str]:
    """Library -> version, for those of `libraries` that are installed beside the interpreter or script `python`.

    It reads folder names, since importing them would take seconds. A CUDA build of torch also gives "cuda".
    """
    import glob
    import shutil

    wanted = {name.lower().replace("-", "_"): name for name in libraries}
    prefix = glob.escape(os.path.dirname(os.path.dirname(shutil.which(python) or python)))
    found = {}
    for path in sorted(glob.glob(f"{prefix}/lib/python3*/*-packages/*.dist-info")):
        match = _DIST_INFO.fullmatch(os.path.basename(path))
        if match and (library := wanted.get(match[1].lower())):
            found[library] = match[2]
            if library == "torch" and match[3]:
                found["cuda"] = f"{match[3]}.{match[4]}"
    return found
