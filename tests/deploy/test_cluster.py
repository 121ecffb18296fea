"""The manifests against a real kube-apiserver on loopback. It has no nodes, so nothing is scheduled."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import trustme
import yaml

from tests.deploy.shipped import CHART, DEPLOY, EVERY_OPTION, helm, render_chart, succeed
from tests.support import eventually, free_port, need_program

pytestmark = pytest.mark.cluster


def program(name):
    return need_program(name, f"{name} (scripts/install-tools cluster)")


def operator_definition(kind):
    """Stands in for the Prometheus Operator's definition, so it checks the metadata but not the spec."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def start(stack, folder, name, **flags):
    log = stack.enter_context((folder / f"{name}.log").open("w"))
    arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
    process = stack.enter_context(subprocess.Popen([program(name), *arguments], stdout=log, stderr=log))
    stack.callback(process.kill)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment that points kubectl and helm at the server, and at no other."""
    folder = tmp_path_factory.mktemp("cluster")
    authority, token, port = trustme.CA(), secrets.token_hex(), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "ca.pem")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder), "PATH": os.environ["PATH"]}

    with ExitStack() as stack:
        start(
            stack,
            folder,
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        start(
            stack,
            folder,
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            allow_privileged="true",
            tls_cert_file=folder / "server.pem",
            tls_private_key_file=folder / "server.pem",
            token_auth_file=folder / "tokens.csv",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=folder / "server.pem",
            service_account_signing_key_file=folder / "server.pem",
            # No controller runs to make the default service account.
            disable_admission_plugins="ServiceAccount",
        )
        ready = [program("kubectl"), "get", "--raw=/readyz"]
        eventually(lambda: subprocess.run(ready, env=env, capture_output=True).returncode == 0, 200)
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        create(env, [runtime | {"handler": "nvidia"}, *map(operator_definition, ("ServiceMonitor", "PrometheusRule"))])
        succeed(program("kubectl"), "wait", "--for=condition=Established", "crd", "--all", env=env)
        yield env


def create(env, manifests, *flags):
    command = [program("kubectl"), "create", "--validate=strict", "--filename=-", *flags]
    return succeed(*command, input=yaml.safe_dump_all(manifests), env=env).splitlines()


def with_their_pods(manifests):
    """Some checks run only on a pod, which no controller is here to make."""
    templates = [each["spec"]["template"] for each in manifests if each["kind"] in ("DaemonSet", "Job")]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "pod-"}}
    return [*manifests, *(pod | {"spec": template["spec"]} for template in templates)]


@pytest.mark.parametrize(
    "settings",
    [
        (),
        EVERY_OPTION,
        ("nvidia.enabled=false", "amd.nodeLabel=", "leaseFolder=", "hostPID=false"),
        ("nvidia.nodeLabel=", "amd.enabled=false", "nvidia.driverLibraries=/opt/lib"),
    ],
    ids=["defaults", "every option", "least", "mounted driver"],
)
def test_the_server_accepts_the_chart(cluster, settings):
    manifests = with_their_pods(render_chart(*settings, release="r" * 53))
    assert len(create(cluster, manifests, "--dry-run=server")) == len(manifests)


def test_the_server_accepts_the_preflight_example(cluster):
    example = (DEPLOY / "helm" / "examples" / "preflight-job.yaml").read_text()
    assert len(create(cluster, with_their_pods(list(yaml.safe_load_all(example))), "--dry-run=server")) == 3


def test_the_server_notices_a_misspelt_field(cluster):
    manifests = render_chart()
    manifests[-1]["spec"]["template"]["spec"]["hostPid"] = True
    with pytest.raises(AssertionError, match="hostPid"):
        create(cluster, manifests, "--dry-run=server")


def test_helm_installs_and_upgrades_the_chart(cluster):
    install = [helm(), "upgrade", "--install", "gpuprobe", CHART, "--set=image.repository=example.com/gpuprobe"]
    assert "nvidia.com/gpu.present=true" in succeed(*install, env=cluster)
    assert "runtimeClassName" in succeed(helm(), "get", "manifest", "gpuprobe", env=cluster)
    succeed(program("kubectl"), "delete", "runtimeclass", "nvidia", env=cluster)
    assert "REVISION: 2" in succeed(*install, *(f"--set={each}" for each in EVERY_OPTION), env=cluster)
    assert "runtimeClassName" not in succeed(helm(), "get", "manifest", "gpuprobe", env=cluster)
