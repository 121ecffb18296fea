"""The commands in the README and the guide run, and print what those pages show."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.serve.daemon import Daemon
from tests.support import ROOT

ADDRESS = "http://127.0.0.1:9840"
SECTIONS = {
    f"{page}: {section.splitlines()[0]}": steps
    for page in ("README.md", "docs/guide.md")
    for section in re.split(r"(?m)^#{1,2} (?=\w)", (ROOT / page).read_text())
    if (steps := re.findall(r"(?m)^\$ (.*)\n((?:[^$`\n].*\n|\n(?!\$))*)", section))
}


def squeezed(text):
    return " ".join(text.split())


def test_every_task_of_the_guide_has_commands():
    assert len([name for name in SECTIONS if "guide" in name]) == 6


@pytest.mark.parametrize("section", SECTIONS)
def test_the_commands_print_what_is_shown(section, nvml, tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "GPUPROBE_TIMEOUT": "60s"}
    with ExitStack() as running:
        daemon = None
        for line, shown in SECTIONS[section]:
            words = shlex.split(line.replace(ADDRESS, daemon.url) if daemon else line)
            if words[:2] == ["gpuprobe", "serve"]:
                daemon = running.enter_context(Daemon(*(word for word in words[2:] if word != "&"), env=env))
                printed = daemon.wait_until_ready().log
            elif words[0] == "curl":
                printed = daemon.scrape().text
            else:
                done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
                printed = done.stdout + done.stderr
                assert done.returncode == int(shown.startswith("REJECTED")), printed
            for piece in filter(None, map(squeezed, re.split(r"\.\.\.|\n", shown))):
                assert piece in squeezed(printed), f"{line} printed:\n{printed}"
    assert not (folder / "best.pt").exists()
