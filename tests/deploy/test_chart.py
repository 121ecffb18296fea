import json
import subprocess

import pytest
import yaml

from gpuprobe import __version__
from tests.deploy.shipped import CHART, EVERY_OPTION, dashboard, helm, render_chart, rule_groups, succeed

NVIDIA, CLIENT, INTEL = "nvidia.com/gpu.present", "nvidia.com/gpu.deploy.client", "intel.feature.node.kubernetes.io/gpu"
AMD, AMD_VGPU = "feature.node.kubernetes.io/amd-gpu", "feature.node.kubernetes.io/amd-vgpu"


def pods(manifests):
    """Vendor -> the spec of its pods."""
    return {
        each["metadata"]["name"].rpartition("-")[2]: each["spec"]["template"]["spec"]
        for each in manifests
        if each["kind"] == "DaemonSet"
    }


def runs_on(pod, *labels, **valued):
    """Whether the pod's affinity admits a node with these labels, which are "true" unless given a value."""
    node = dict.fromkeys(labels, "true") | valued

    def holds(rule):
        listed = node.get(rule["key"]) in rule.get("values", ())
        return {"In": listed, "NotIn": not listed, "DoesNotExist": rule["key"] not in node}[rule["operator"]]

    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return any(all(map(holds, term["matchExpressions"])) for term in required["nodeSelectorTerms"])


@pytest.mark.parametrize("settings", [(), EVERY_OPTION], ids=["defaults", "every option"])
def test_helm_lint_passes(settings):
    assert "0 chart(s) failed" in succeed(helm(), "lint", "--strict", CHART, *(f"--set={each}" for each in settings))


def test_the_chart_names_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_by_default_pods_claim_no_gpu_and_none_is_privileged():
    manifests = render_chart()
    assert sorted(each["kind"] for each in manifests) == ["DaemonSet", "DaemonSet", "Service"]
    for pod in pods(manifests).values():
        for container in pod["initContainers"] + pod["containers"]:
            assert {*container["resources"]["limits"], *container["resources"]["requests"]} == {"cpu", "memory"}
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        (daemon,) = pod["containers"]
        assert daemon["securityContext"]["runAsNonRoot"]
        assert daemon["securityContext"]["privileged"] is False
        assert daemon["livenessProbe"]["httpGet"]["path"] == "/healthz"
        assert daemon["readinessProbe"]["httpGet"]["path"] == "/readyz"


@pytest.mark.parametrize(
    ("labels", "vendors"),
    [
        ([], []),
        ([NVIDIA, AMD, INTEL], ["nvidia"]),
        ([AMD, INTEL], ["amd"]),
        ([AMD_VGPU], ["amd"]),
        ([INTEL], ["intel"]),
    ],
)
def test_a_node_with_any_gpus_gets_one_pod(labels, vendors):
    by_vendor = pods(render_chart("intel.enabled=true"))
    assert [vendor for vendor, pod in by_vendor.items() if runs_on(pod, *labels)] == vendors


def test_the_nvidia_pod_leaves_for_a_driver_upgrade():
    pod = pods(render_chart())["nvidia"]
    values = ("true", "false", "paused-for-driver-upgrade")
    assert [runs_on(pod, NVIDIA, **{CLIENT: value}) for value in values] == [True, False, False]
    by_vendor = pods(render_chart("nvidia.operatorClient=true"))
    assert (by_vendor["nvidia"]["nodeSelector"], by_vendor["amd"]["nodeSelector"]) == ({CLIENT: "true"}, {})


def test_the_nvidia_pod_has_other_ways_to_its_gpus_than_the_runtime_class():
    def template(*settings):
        return next(each for each in render_chart(*settings) if each["kind"] == "DaemonSet")["spec"]["template"]

    assert template()["spec"]["runtimeClassName"] == "nvidia"
    by_plugin, by_mount = template("nvidia.runtimeClassName="), template("nvidia.driverLibraries=/opt/lib64")
    assert "runtimeClassName" not in by_plugin["spec"] | by_mount["spec"]
    assert list(by_plugin["metadata"]["annotations"]) == ["nvidia.cdi.k8s.io/container.gpuprobe"]
    assert {"path": "/opt/lib64", "type": "Directory"} in [each.get("hostPath") for each in by_mount["spec"]["volumes"]]


def test_behind_a_web_config_the_kubelet_needs_no_password():
    daemon = pods(render_chart("webConfigSecret=web"))["amd"]["containers"][0]
    assert daemon["livenessProbe"]["tcpSocket"] == daemon["readinessProbe"]["tcpSocket"] == {"port": "metrics"}


def test_the_packaged_chart_carries_the_rules_and_dashboards(tmp_path):
    succeed(helm(), "package", CHART, "--destination", tmp_path)
    by_kind = {each["kind"]: each for each in render_chart(*EVERY_OPTION, chart=next(tmp_path.glob("*.tgz")))}
    assert by_kind["PrometheusRule"]["spec"]["groups"] == rule_groups()
    assert list(map(json.loads, by_kind["ConfigMap"]["data"].values())) == [dashboard("fleet"), dashboard("host")]
    monitor = by_kind["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= by_kind["Service"]["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["scheme"] == "https"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("port=9840", "set image.repository"),
        ("image.repository=x,serviceMonitor.enable=true", "enable"),
        ("image.repository=x,nvidia.nodeLabel=", "amd.enabled=false"),
    ],
)
def test_wrong_values_are_refused_with_the_cause(settings, complaint):
    done = subprocess.run([helm(), "template", CHART, "--set", settings], capture_output=True, text=True)
    assert done.returncode != 0
    assert complaint in done.stderr
