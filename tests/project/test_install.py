"""The package works once installed, away from the checkout."""

import ast
import importlib.metadata
import json
import re
import shutil
import site
import subprocess
import sys
import urllib.request

import pytest

from gpuprobe.text import fold
from tests.support import ROOT, eventually, free_port, need_program


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def as_wheel(source, folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", source)
    return next((folder / "dist").glob("*.whl"))


def as_git_url(source, folder):
    git = [need_program("git", "git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        run(*git, *step)
    return f"git+file://{source}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_serve_and_preflight_work_once_installed(package, tmp_path, nvml):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "gpuprobe", source / "gpuprobe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # The dependencies are borrowed, so that no network is needed. Their folder's own .pth files are not read.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = venv / "bin/python"
    run(python, "-m", "pip", "install", "-I", "--no-deps", "--no-build-isolation", package(source, tmp_path), cwd=venv)
    shutil.rmtree(source)
    assert run(python, "-c", "import gpuprobe; print(gpuprobe.__file__)", cwd=venv).startswith(str(venv))

    verdict = json.loads(run(venv / "bin/gpuprobe", "preflight", ROOT / "examples/llama-lora.yaml", "--json", cwd=venv))
    assert (verdict["verdict"], verdict["devices"][0]["uuid"]) == ("fits", nvml.cards[0].uuid)

    address = f"127.0.0.1:{free_port()}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def serves(path):
        try:
            return nvml.cards[0].name in direct.open(f"http://{address}{path}").read().decode()
        except OSError:
            return False

    with subprocess.Popen([venv / "bin/gpuprobe", "serve", "--listen", address], cwd=venv) as daemon:
        try:
            assert eventually(lambda: serves("/metrics") and serves("/"))
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_the_package_imports_only_what_it_declares_and_declares_only_what_it_imports():
    """The tests' own packages would hide a missing dependency. The worker runs in the job's interpreter."""
    imported = set()
    for path in set((ROOT / "gpuprobe").rglob("*.py")) - set((ROOT / "gpuprobe/estimator/trace/worker").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    with_onnx = {"onnx", "numpy", "google"}
    owners = importlib.metadata.packages_distributions()
    used = {fold(owners[name][0]) for name in imported - sys.stdlib_module_names - with_onnx - {"gpuprobe"}}
    listed = re.search(r"(?ms)^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text())[1]
    assert used == {fold(name) for name in re.findall(r'(?m)^ +"([\w-]+)', listed)}
