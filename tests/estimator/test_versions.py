import pytest

from gpuprobe.versions import installed_versions, is_at_least, is_before, parse_version


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("2.10", (2, 10, 0)),
        ("v5", (5, 0, 0)),
        ("==0.6.4.post1", (0, 6, 4)),
        ("2.4.1+cu121", (2, 4, 1)),
        ("2.6.0a0+git1234", (2, 6, 0)),
        ("b4521", (4521, 0, 0)),
        ("latest", None),
        (None, None),
    ],
)
def test_parsing(text, numbers):
    assert parse_version(text) == numbers


def test_comparisons():
    assert is_before("2.9", (2, 10))
    assert not is_before("5", (5, 0))
    assert is_at_least("5", (5, 0, 0))
    assert not is_before(None, (99,))
    assert not is_at_least(None, (0,))


def test_installed_versions_are_read_from_folder_names(tmp_path):
    for name in ("torch-2.4.1+cu121", "flash_attn-2.6.3", "torchvision-0.19.1"):
        (tmp_path / "lib/python3.11/site-packages" / f"{name}.dist-info").mkdir(parents=True)
    found = installed_versions(str(tmp_path / "bin/python"), ["torch", "flash-attn", "peft"])
    assert found == {"torch": "2.4.1", "cuda": "12.1", "flash-attn": "2.6.3"}
