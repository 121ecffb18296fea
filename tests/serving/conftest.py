import pytest

from tests.hub.conftest import hub  # noqa: F401
from tests.serving.support import Asker


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return Asker(tmp_path)
