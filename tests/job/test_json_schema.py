import json

import jsonschema
import pytest
import yaml

from gpuprobe.job.json_schema import job_schema
from gpuprobe.job.reference import key_table, with_key_table
from tests.support import ROOT

_EXAMPLES = {path: yaml.safe_load(path.read_text()) for path in sorted((ROOT / "examples").rglob("*.yaml"))}
# The others are training configs.
JOBS = [path for path, keys in _EXAMPLES.items() if keys.keys() & {"memory", "model", "from", "command"}]


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs/job.schema.json").read_text()) == job_schema(), "run `make docs`"


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.name)
def test_the_examples_pass_it(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), job_schema())


@pytest.mark.parametrize("job", [{}, {"memory": 12}, {"model": "m", "batch_sise": 1}, {"model": "m", "task": "x"}])
def test_it_refuses_mistakes(job):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, job_schema())


def test_the_table_of_keys_is_current():
    page = (ROOT / "docs/jobs.md").read_text()
    assert key_table() + "\n" in page, "run `make docs`"
    assert with_key_table(page.replace("`gpus` |", "`cards` |")) == page
