import os
from functools import cache

import pytest

from tests.serving.llama_cpp.models import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Architecture -> the path of a model of it."""
    folder = tmp_path_factory.mktemp("gguf")
    return cache(lambda architecture="llama": str(write_model(folder / f"{architecture}.gguf", architecture)))


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("LLAMA_", "OLLAMA_", "GGML_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
