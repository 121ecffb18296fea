import pytest

from tests.hub.server import loopback_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with loopback_hub(tmp_path / "hf") as server:
        for name, value in server.environ.items():
            monkeypatch.setenv(name, value)
        yield server
