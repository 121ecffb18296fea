import itertools
import json
import re
import subprocess

import pytest

from tests.deploy.shipped import dashboard, panels, succeed
from tests.support import ROOT, need_program

units = pytest.importorskip("grafana_foundation_sdk.models.units", reason="grafana-foundation-sdk needs Python 3.11")
build = pytest.importorskip("grafana.build")

each_dashboard = pytest.mark.parametrize("name", ["fleet", "host"])

# JSON holds an enum's values, which TypeScript does not accept for the enum itself.
PRELUDE = """
import type * as schema from '@grafana/schema';
import type * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as timeseries
    from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';
type Json<T> = unknown extends T ? T
    : T extends string ? `${T}`
    : T extends object ? {[K in keyof T]: Json<T[K]>} : T;
"""
UNIT_OF_SUFFIX = {
    "_bytes": units.BytesIEC,
    "_ratio": units.PercentUnit,
    "_celsius": units.Celsius,
    "_watts": units.Watt,
    "_hertz": units.Hertz,
    "_seconds": units.Seconds,
    "_bytes_per_second": units.BytesPerSecondIEC,
    "_bytes_total": units.BytesPerSecondIEC,
}


def schema_errors(boards, folder):
    """What tsc says of the dashboards, and of each panel's options under the schema of its type."""
    tsc = need_program("tsc", "typescript (scripts/install-tools)")
    typed = [("schema.Dashboard", board) for board in boards]
    for panel in (panel for board in boards for panel in board["panels"] if panel["type"] != "row"):
        typed.append((f"{panel['type']}.Options", panel["options"]))
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            typed.append((f"Partial<{panel['type']}.FieldConfig>", custom))
    lines = (f"const v{number}: Json<{kind}> = {json.dumps(value)};\n" for number, (kind, value) in enumerate(typed))
    (folder / "check.ts").write_text(PRELUDE + "".join(lines))
    (folder / "node_modules").symlink_to(ROOT / ".tools" / "grafana" / "node_modules")
    flags = "--noEmit --strict --skipLibCheck --lib es2020 --module commonjs --moduleResolution node10"
    done = subprocess.run([tsc, *flags.split(), "check.ts"], cwd=folder, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_committed_json_is_what_the_code_builds():
    assert {path.name: path.read_text() for path in build.FOLDER.iterdir()} == build.dashboards(), (
        "run `make dashboards`"
    )


def test_dashboards_pass_grafanas_schema(tmp_path):
    assert schema_errors([dashboard("fleet"), dashboard("host")], tmp_path) == ""


def test_the_schema_check_notices_mistakes(tmp_path):
    board = dashboard("fleet") | {"refreshh": "1m"}
    board["panels"][1]["options"]["graphMode"] = "spiral"
    errors = schema_errors([board], tmp_path)
    assert "refreshh" in errors
    assert "spiral" in errors


def shown_unit(panel, target):
    """The unit of a query's values. The schema takes any word for a unit."""
    if panel["type"] != "table":
        return panel["fieldConfig"]["defaults"]["unit"]
    heading = panel["transformations"][-1]["options"]["renameByName"].get(f"Value #{target['refId']}")
    styles = [each["properties"] for each in panel["fieldConfig"]["overrides"] if each["matcher"]["options"] == heading]
    return next((each["value"] for each in itertools.chain(*styles) if each["id"] == "unit"), units.NoUnit)


def test_the_fleets_sums_count_shared_memory_once(tmp_path):
    series = []
    for uuid, group, size in (("a", "card/1", 40), ("b", "card/1", 40), ("c", "", 2), ("d", "", 1)):
        labels = f'instance="host", uuid="{uuid}", gpu="0"'
        series.append({"series": f'gpuprobe_device_info{{{labels}, memory_group="{group}"}}', "values": "1"})
        for part in ("total", "used", "leased", "available"):
            series.append({"series": f"gpuprobe_memory_{part}_bytes{{{labels}}}", "values": str(size)})
    sums = (panel for panel in panels("fleet") if panel["title"] in ("Available", "Leased", "Memory"))
    queries = [re.sub(r"\$(host|model)", ".*", target["expr"]) for panel in sums for target in panel["targets"]]
    assert len(queries) == 6
    checks = [{"expr": query, "exp_samples": [{"value": 83 if "leased" in query else 43}]} for query in queries]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in succeed(need_program("promtool", "prometheus"), "test", "rules", tmp_path / "test.json")


@each_dashboard
def test_each_query_is_shown_in_its_metrics_unit(name):
    for panel in panels(name):
        for target in panel["targets"]:
            first_metric = re.search(r"gpuprobe_\w+|ALERTS", target["expr"])[0]
            expected = [unit for suffix, unit in UNIT_OF_SUFFIX.items() if first_metric.endswith(suffix)]
            assert shown_unit(panel, target) in (expected or [units.NoUnit, units.Short]), panel["title"]


@each_dashboard
def test_every_query_follows_the_data_source_and_host_variables(name):
    declared = {variable["name"] for variable in dashboard(name)["templating"]["list"]}
    for target in (target for panel in panels(name) for target in panel["targets"]):
        assert target["datasource"]["uid"] == "${datasource}"
        assert {"host"} <= set(re.findall(r"\$([a-z]+)", target["expr"])) <= declared


@each_dashboard
def test_panels_tile_the_page(name):
    boxes = [panel["gridPos"] for panel in dashboard(name)["panels"]]
    cells = [(box["y"] + y, box["x"] + x) for box in boxes for y in range(box["h"]) for x in range(box["w"])]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
