"""PyTorch's allocator variables are read as PyTorch reads them."""

import pytest

from gpuprobe.job.load import job_from_mapping

CUDA, HIP, GENERIC = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
ON = "expandable_segments:True"


@pytest.fixture
def job_under(monkeypatch):
    def job_under(environ, **keys):
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        return job_from_mapping({"model": "m", **keys})

    return job_under


@pytest.mark.parametrize(
    ("environ", "keys", "expected"),
    [
        ({CUDA: f"max_split_size_mb:128, {ON}"}, {}, "expandable"),
        ({HIP: ON}, {}, "expandable"),
        ({GENERIC: ON}, {}, "expandable"),
        ({CUDA: "max_split_size_mb:128", GENERIC: ON}, {}, None),
        ({CUDA: "", HIP: ON}, {}, None),
        ({HIP: "expandable_segments:False", GENERIC: ON}, {}, None),
        ({GENERIC: ON}, {"versions": {"torch": "2.8"}}, None),
        ({CUDA: f"{ON},expandable_segments:False"}, {}, None),
        ({CUDA: f"{ON},backend:cudaMallocAsync"}, {}, None),
        ({CUDA: ON}, {"allocator": "default"}, "default"),
        ({}, {"command": f"{CUDA}={ON} python train.py"}, "expandable"),
        ({CUDA: ON}, {"command": f"env -u {CUDA} python train.py"}, None),
        ({GENERIC: ON}, {"command": f"env {CUDA}=max_split_size_mb:64 python train.py"}, None),
    ],
)
def test_the_allocator(job_under, environ, keys, expected):
    assert job_under(environ, **keys).allocator == expected


def test_a_variable_that_is_passed_over_is_named(job_under):
    assert f"{GENERIC} is not used: PyTorch reads only {CUDA}" in job_under({CUDA: "", GENERIC: ON}).assumptions


@pytest.mark.parametrize(
    ("setting", "named"), [("backend:cudaMallocAsync", "driver's allocator"), ("roundup_power2_divisions:16", "1/16")]
)
def test_a_setting_with_a_small_effect_is_a_warning(job_under, setting, named):
    job = job_under({CUDA: setting})
    assert named in job.warnings[0]
    assert job.unmodelled == ()


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("roundup_power2_divisions:4", "1/4"),
        ("roundup_power2_divisions:[256:1,512:2,>:8]", "1/2"),
        ("per_process_memory_fraction:0.5", "0.5 of the card"),
    ],
)
def test_a_setting_with_a_large_effect_rules_out_a_fit(job_under, setting, named):
    job = job_under({CUDA: setting})
    assert named in job.unmodelled[0]
    assert job.only_adds == set(job.unmodelled)
