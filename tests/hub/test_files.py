"""A model's files, through the real huggingface_hub and a hub on loopback."""

import pytest

from gpuprobe.errors import InputError
from gpuprobe.estimator.hub.cache import Repository, parse_repository
from gpuprobe.estimator.hub.client import HubError, NotOnHubError
from gpuprobe.estimator.hub.files import open_model

DATA = bytes(range(256)) * 1000


@pytest.fixture(autouse=True)
def _model(hub):
    hub.models["open/model"] = {"config.json": b"{}", "q4/weights.gguf": DATA}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpt2", Repository("gpt2")),
        ("a/b@refs/pr/1", Repository("a/b", "refs/pr/1")),
        ("https://huggingface.co/a/b/", Repository("a/b")),
        ("a/b/c", None),
        ("a/b@x/../../y", None),
        ("models/config.json", None),
    ],
)
def test_hub_ids(text, expected):
    assert parse_repository(text) == expected


def test_a_folder_is_read_without_the_hub(tmp_path, hub):
    (tmp_path / "open/model/q4").mkdir(parents=True)
    (tmp_path / "open/model/q4/weights.gguf").write_bytes(DATA)
    files = open_model("open/model", folder=str(tmp_path))
    assert files.sizes() == {"q4/weights.gguf": len(DATA)}
    assert files.read("q4/weights.gguf", len(DATA) - 2, 2**60) == DATA[-2:]
    assert (files.fetch("config.json"), hub.asked) == (None, [])


def test_a_fetched_file_is_then_served_from_the_cache(hub):
    path = open_model("open/model").fetch("config.json")
    hub.asked.clear()
    assert open_model("open/model").fetch("config.json") == path
    assert not hub.asked
    assert open_model("open/model").fetch("absent.json") is None


def test_a_large_file_is_not_downloaded(hub):
    with pytest.raises(InputError, match="larger than the limit of 1 KiB"):
        open_model("open/model").fetch("q4/weights.gguf", 1024)
    assert {method for method, _, _ in hub.asked} == {"HEAD"}


def test_sizes_and_ranges(hub):
    files = open_model("open/model")
    assert files.sizes() == {"config.json": 2, "q4/weights.gguf": len(DATA)}
    ranges = [("q4/weights.gguf", start, 10) for start in (0, 300, len(DATA) - 4, len(DATA))]
    assert files.read_ranges(ranges) == [DATA[:10], DATA[300:310], DATA[-4:], b""]


def test_a_server_that_ignores_ranges(hub):
    hub.ranges = False
    assert open_model("open/model").read("q4/weights.gguf", 0, 10) == DATA[:10]
    with pytest.raises(HubError, match="does not serve parts"):
        open_model("open/model").read("q4/weights.gguf", 5, 10)


REQUESTS = pytest.mark.parametrize(
    "ask", [lambda f: f.fetch("config.json"), lambda f: f.sizes(), lambda f: f.read("config.json", 0, 2)]
)


@REQUESTS
def test_a_gated_model_needs_the_commands_token(hub, ask):
    hub.token = "secret"
    with pytest.raises(HubError, match="is gated"):
        ask(open_model("open/model"))
    assert ask(open_model("open/model", environ=hub.environ | {"HF_TOKEN": "secret"}))


@REQUESTS
def test_a_busy_hub_is_not_waited_for(hub, ask):
    hub.status = 429
    with pytest.raises(HubError, match="the hub answered 429"):
        ask(open_model("open/model"))


@REQUESTS
def test_offline(hub, ask):
    with pytest.raises(HubError, match="HF_HUB_OFFLINE is set"):
        ask(open_model("open/model", environ=hub.environ | {"HF_HUB_OFFLINE": "1"}))
    assert not hub.asked


@REQUESTS
def test_what_the_hub_lacks_is_the_users_mistake(hub, ask):
    with pytest.raises(NotOnHubError, match="nor a model on the hub"):
        ask(open_model("nobody/model"))
    with pytest.raises(NotOnHubError, match="has no revision v2"):
        ask(open_model("open/model", revision="v2"))


def test_one_deadline_covers_every_request(hub):
    hub.stalls = True
    files = open_model("open/model", environ=hub.environ | {"GPUPROBE_HUB_TIMEOUT": "300ms"})
    with pytest.raises(HubError):
        files.sizes()
    hub.stalls = False
    with pytest.raises(HubError, match=r"did not answer within 0\.3 s"):
        files.fetch("config.json")
