import base64
import http.client
import json
import ssl

import bcrypt
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from gpuprobe.errors import InputError
from gpuprobe.serve.messages import Request, plain
from gpuprobe.serve.server import Server
from gpuprobe.serve.web_config import read_web_config
from gpuprobe.serve.web_config_watcher import WebConfigWatcher
from tests.fleet.prometheus import prometheus
from tests.serve.daemon import Daemon
from tests.serve.samples import saved
from tests.support import eventually, gpuprobe

HASH = bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode()
AUTHORITY = trustme.CA()
SERVER = AUTHORITY.issue_cert("127.0.0.1")
TLS = "tls_server_config:\n  cert_file: cert.pem\n  key_file: key.pem\n"
MUTUAL = TLS + "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.pem\n"
USERS = f"basic_auth_users:\n  ada: {HASH}\n"


def configure(folder, text):
    SERVER.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    SERVER.private_key_pem.write_to_path(folder / "key.pem")
    AUTHORITY.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "web.yml").write_text(text)
    return str(folder / "web.yml")


def client(certificate=None, trusting=AUTHORITY):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.configure_trust(context)
    if certificate:
        certificate.configure_cert(context)
    return context


def basic(credentials):
    return {"Authorization": "Basic " + base64.b64encode(credentials).decode()}


def answers(daemon, tls, credentials=b"ada:right"):
    try:
        return daemon.request("/metrics", tls=tls, headers=basic(credentials)).status == 200
    except (OSError, http.client.HTTPException):
        return False


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    names = "  client_allowed_sans: [prometheus.test, '::1']\n  min_version: TLS13\n"
    headers = "http_server_config:\n  http2: false\n  headers: {X-Frame-Options: DENY}\n"
    with Daemon(
        "--snapshot", saved(folder), "--web-config", configure(folder, MUTUAL + names + USERS + headers)
    ) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def known():
    return client(AUTHORITY.issue_cert("prometheus.test"))


def test_a_known_client_with_the_right_password_gets_in(daemon, known):
    for _ in range(2):
        reply = daemon.request(
            "/api/v1/preflight", b"memory: 1GiB\n#" + b"x" * 60_000, tls=known, headers=basic(b"ada:right")
        )
        assert json.loads(reply.body)["verdict"] == "fits"
    assert reply.headers["X-Frame-Options"] == "deny"
    assert answers(daemon, client(AUTHORITY.issue_cert("0:0::1")))


@pytest.mark.parametrize(
    "headers",
    [
        {},
        basic(b"ada:wrong"),
        basic(b"eve:right"),
        basic(b"ada:right\0"),
        basic(b"ada:" + b"x" * 200),
        basic(b"ada"),
        {"Authorization": "Basic \xe9"},
        {"Authorization": "Bearer right"},
    ],
)
def test_a_wrong_password_is_refused_on_every_route(daemon, known, headers):
    assert answers(daemon, known)
    for path in ("/metrics", "/healthz", "/", "/api/v1/devices"):
        reply = daemon.request(path, tls=known, headers=headers)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, 'Basic realm="gpuprobe"')


def test_clients_without_a_fit_certificate_are_refused(daemon, known):
    outdated = client(AUTHORITY.issue_cert("prometheus.test"))
    outdated.maximum_version = ssl.TLSVersion.TLSv1_2
    assert not answers(daemon, None)
    assert not answers(daemon, client())
    assert not answers(daemon, client(trustme.CA().issue_cert("prometheus.test")))
    assert not answers(daemon, client(AUTHORITY.issue_cert("other.test")))
    assert not answers(daemon, outdated)
    assert answers(daemon, known)


def test_prometheus_scrapes_with_a_certificate_and_a_password(daemon, tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    AUTHORITY.issue_cert("prometheus.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    job = {
        "job_name": "gpuprobe",
        "scrape_interval": "1s",
        "scheme": "https",
        "tls_config": {"ca_file": "ca.pem", "cert_file": "own.pem", "key_file": "own.pem"},
        "basic_auth": {"username": "ada", "password": "right"},
        "static_configs": [{"targets": [f"127.0.0.1:{daemon.port}"]}],
    }
    with prometheus(tmp_path, {"scrape_configs": [job]}) as server:
        eventually(lambda: server.values("count(gpuprobe_device_info)") == [2])


def test_a_renewed_certificate_is_picked_up(tmp_path):
    with Daemon("--snapshot", saved(tmp_path), "--web-config", configure(tmp_path, TLS)) as daemon:
        assert answers(daemon, client())
        successor = trustme.CA()
        renewed = successor.issue_cert("127.0.0.1")
        renewed.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        renewed.private_key_pem.write_to_path(tmp_path / "key.pem")
        eventually(lambda: answers(daemon, client(trusting=successor)))


def test_a_reload_changes_users_but_never_opens_the_daemon(tmp_path):
    def status(credentials):
        answer = server.handler(Request("GET", "/", {"authorization": basic(credentials)["Authorization"]}))
        return (answer.work() if hasattr(answer, "work") else answer).status

    logged = []
    with Server(lambda _: plain(200, "ok"), logged.append) as server:
        watcher = WebConfigWatcher(configure(tmp_path, USERS), server, logged.append)
        for text in ("", "basic_auth_users: ["):
            configure(tmp_path, text)
            watcher.refresh()
            assert "stays as it was" in logged.pop()
            assert (status(b"ada:right"), status(b"ada:wrong")) == (200, 401)
        configure(tmp_path, USERS.replace("ada", "grace"))
        watcher.refresh()
        assert (status(b"ada:right"), status(b"grace:right")) == (401, 200)


def test_inline_pem_and_cipher_suites(tmp_path):
    settings = {
        "cert": SERVER.cert_chain_pems[0].bytes().decode(),
        "key": SERVER.private_key_pem.bytes().decode(),
        "cipher_suites": ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"],
        "max_version": "TLS12",
    }
    context = read_web_config(configure(tmp_path, json.dumps({"tls_server_config": settings}))).tls.context
    assert [each["name"] for each in context.get_ciphers() if each["protocol"] == "TLSv1.2"] == [
        "ECDHE-ECDSA-AES256-GCM-SHA384"
    ]
    assert context.maximum_version == ssl.TLSVersion.TLSv1_2


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("basic_auth_user: {}", 1, "did you mean 'basic_auth_users'"),
        ("basic_auth_users:\n  ada: hunter2", 2, "not a bcrypt hash"),
        ("basic_auth_users: [hunter2]", 1, "key: value"),
        ("rate_limit: {burst: 1}", 1, "does not support"),
        ("http_server_config:\n  http2: true", 2, "only HTTP/1.1"),
        ("http_server_config:\n  headers: {Server: x}", 2, "unknown setting"),
        ('http_server_config:\n  headers: {X-XSS-Protection: "1\\r\\nA: b"}', 2, "one line"),
        ("tls_server_config:", 1, "cert_file: is missing"),
        (TLS + "  curve_preferences: [X25519]", 4, "does not support"),
        (TLS + "  min_version: TLS10", 4, "unsupported value"),
        (TLS + "  min_version: TLS13\n  max_version: TLS12", 5, "below min_version"),
        (TLS + "  cipher_suites: [TLS_RSA_WITH_RC4_128_SHA]", 4, "unsupported value"),
        (TLS + "  client_auth_type: RequireAnyClientCert", 4, "unsupported value"),
        (TLS + "  client_auth_type: RequireAndVerifyClientCert", 1, "client_ca_file: is missing"),
        (TLS + "  client_ca_file: ca.pem", 4, "no effect"),
        (TLS + "  client_allowed_sans: [a]", 4, "needs"),
        (TLS + "  key: hunter2", 4, "either"),
        (TLS.replace("key.pem", "gone.pem"), 3, "cannot be read"),
        (TLS.replace("cert.pem", "ca.pem"), 3, "not the certificate's key"),
        (TLS.replace("cert.pem", "web.yml"), 2, "not usable PEM"),
        (TLS.replace("key.pem", "locked.pem"), 3, "encrypted"),
        (MUTUAL.replace("ca.pem", "key.pem"), 5, "no PEM certificate"),
    ],
    ids=lambda value: value if isinstance(value, str) and ":" not in value else "",
)
def test_a_setting_that_cannot_be_obeyed_is_an_error(tmp_path, text, line, words):
    key = serialization.load_pem_private_key(SERVER.private_key_pem.bytes(), None)
    locked = serialization.BestAvailableEncryption(b"x")
    (tmp_path / "locked.pem").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )
    with pytest.raises(InputError, match=words) as caught:
        read_web_config(configure(tmp_path, text))
    assert caught.value.line == line
    assert "hunter2" not in str(caught.value)


def test_such_an_error_stops_start_up(tmp_path):
    path = configure(tmp_path, "rate_limit: {burst: 1}")
    done = gpuprobe("serve", "--listen", "127.0.0.1:0", "--web-config", path, timeout=60)
    assert (done.returncode, "listening" in done.stderr) == (2, False)
    assert "web.yml:1: rate_limit" in done.stderr


def test_an_empty_path_is_an_error_and_not_an_open_daemon():
    assert gpuprobe("serve", "--listen", "127.0.0.1:0", "--web-config", "", timeout=60).returncode == 2
