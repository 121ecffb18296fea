import inspect
import os
import re
import subprocess
import sys

import pytest

import gpuprobe
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_of_commands_is_current():
    generated = subprocess.run([sys.executable, ROOT / "scripts/reference.py"], capture_output=True, text=True).stdout
    assert generated == (ROOT / "docs/commands.md").read_text(), "run `make docs`"


@pytest.mark.parametrize("name", ["devices", "estimate", "preflight", "plan"])
def test_every_argument_of_a_python_function_is_documented(name):
    function = getattr(gpuprobe, name)
    assert re.findall(r"(?m)^    (\w+): ", inspect.getdoc(function)) == list(inspect.signature(function).parameters)


def test_the_demo_replays_a_made_up_host_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "GPUPROBE_BACKENDS": "opencl"}
    done = subprocess.run([sys.executable, ROOT / "scripts/demo.py"], env=env, capture_output=True, text=True)
    assert (done.returncode, "MADE-UP" in done.stdout, "UNKNOWN" in done.stdout) == (0, True, False), done.stderr
    assert done.stdout.count("gpuprobe_memory_free_bytes{") == 8
    assert all(shown in done.stdout for shown in ("sft-8b.yaml needs", "longest context", 'origin="replay"'))
