"""The files under deploy/ and grafana/, as the tests read them."""

import json
import subprocess

import yaml

from tests.support import ROOT, need_program

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "gpuprobe"
EVERY_OPTION = (
    "serviceMonitor.enabled=true",
    "serviceMonitor.endpoint.scheme=https",
    "serviceMonitor.labels.release=monitoring",
    "rules.enabled=true",
    "dashboards.enabled=true",
    "nvidia.mig=true",
    "nvidia.operatorClient=true",
    "intel.enabled=true",
    "podNames=true",
    "compatDcgm=true",
    "processSeries=20",
    "webConfigSecret=web",
    "podLabels.team=ml",
    "podAnnotations.note=text",
    "extraEnv[0].name=GPUPROBE_BACKENDS",
    "extraEnv[0].value=nvml",
)


def succeed(*command, **options):
    """What the command printed; its whole output is the failure's message."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def helm():
    return need_program("helm", "kubernetes-helm (scripts/install-tools)")


def render_chart(*settings, release="gpuprobe", chart=CHART):
    sets = [f"--set={setting}" for setting in ("image.repository=registry.example.com/gpuprobe", *settings)]
    return list(filter(None, yaml.safe_load_all(succeed(helm(), "template", release, chart, *sets))))


def rule_groups():
    return yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"]


def alert_rules():
    return [rule for group in rule_groups() for rule in group["rules"] if "alert" in rule]


def dashboard(name):
    return json.loads((ROOT / "grafana" / "dashboards" / f"{name}.json").read_text())


def panels(name):
    return [panel for panel in dashboard(name)["panels"] if panel["type"] != "row"]
