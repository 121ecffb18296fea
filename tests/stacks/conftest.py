import json
from pathlib import Path
from textwrap import dedent

import pytest

from tests.dry_run.conftest import dry, forks, real_peak, run_script  # noqa: F401

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def measure(dry):  # noqa: F811
    """Dry-runs a script's text, which may use scripts/measure.py. Its reports are the result's `measured`."""

    def run(text, **options):
        result = dry(f"import sys; sys.path.append({str(SCRIPTS)!r}); from measure import *\n{dedent(text)}", **options)
        result.measured = dict(json.loads(line[9:]) for line in result.printed if line.startswith("measured "))
        return result

    return run
