"""`tls_server_config`: the server's certificate, and which clients' certificates it accepts."""

from __future__ import annotations

import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpuprobe.errors import InputError
from gpuprobe.serve.config_section import Section
from gpuprobe.serve.server import Stream, WantsWriteError
from gpuprobe.text import read_text
from gpuprobe.units import MIB

_PEMS = ("cert", "key", "client_ca")
_SETTINGS = (
    *_PEMS,
    *(f"{name}_file" for name in _PEMS),
    "client_auth_type",
    "client_allowed_sans",
    "min_version",
    "max_version",
    "cipher_suites",
    "prefer_server_cipher_suites",
)
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
# Go's name -> OpenSSL's.
_CIPHERS = {
    f"TLS_ECDHE_{signature}_WITH_{go}": f"ECDHE-{signature}-{openssl}"
    for signature in ("ECDSA", "RSA")
    for go, openssl in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
    )
}
_KINDS_OF_NAME = ("DNS", "IP Address", "email", "URI")


class Tls(NamedTuple):
    context: ssl.SSLContext
    allowed_names: frozenset[str]
    files: tuple[str, ...]

    def wrap(self, accepted: socket.socket) -> Stream:
        secured = self.context.wrap_socket(accepted, server_side=True, do_handshake_on_connect=False)
        return _TlsStream(secured, self.allowed_names)


class _TlsStream:
    def __init__(self, secured: ssl.SSLSocket, allowed_names: frozenset[str]) -> None:
        self._socket = secured
        self._allowed_names = allowed_names
        self._shaken = False

    def recv(self, size: int) -> bytes:
        try:
            if not self._shaken:
                self._socket.do_handshake()
                self._check_names()
                self._shaken = True
            return self._socket.recv(size)
        except ssl.SSLWantReadError:
            raise BlockingIOError from None
        except ssl.SSLWantWriteError:
            raise WantsWriteError from None

    def send(self, data: memoryview) -> int:
        try:
            return self._socket.send(data)
        except ssl.SSLWantWriteError:
            raise BlockingIOError from None

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _check_names(self) -> None:
        certificate: dict[str, Any] = self._socket.getpeercert() or {}
        names = (_canonical(name) for kind, name in certificate.get("subjectAltName", ()) if kind in _KINDS_OF_NAME)
        if self._allowed_names and self._allowed_names.isdisjoint(names):
            raise ConnectionAbortedError


def _canonical(name: str) -> str:
    try:
        return str(ipaddress.ip_address(name.strip()))
    except ValueError:
        return name


def read_tls(top: Section) -> Tls:
    section = top.section("tls_server_config", _SETTINGS, ("curve_preferences",))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    _set_protocol(context, section)
    _load_certificate(context, section)
    _set_client_policy(context, section)
    names = frozenset(map(_canonical, section.texts("client_allowed_sans")))
    if names and context.verify_mode != ssl.CERT_REQUIRED:
        raise section.error("client_allowed_sans", "needs `client_auth_type: RequireAndVerifyClientCert`")
    return Tls(context, names, tuple(filter(None, (section.file(f"{name}_file") for name in _PEMS))))


def _set_protocol(context: ssl.SSLContext, section: Section) -> None:
    least, most = (
        _VERSIONS[section.choice(key, section.text(key) or default, list(_VERSIONS))]
        for key, default in (("min_version", "TLS12"), ("max_version", "TLS13"))
    )
    if least > most:
        raise section.error("max_version", "is below min_version")
    context.minimum_version, context.maximum_version = least, most
    if suites := [section.choice("cipher_suites", name, list(_CIPHERS)) for name in section.texts("cipher_suites")]:
        context.set_ciphers(":".join(_CIPHERS[name] for name in suites))
    if not section.flag("prefer_server_cipher_suites", default=True):
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE


def _given_as(section: Section, name: str) -> str:
    return name if section.text(name) else f"{name}_file"


def _pem(section: Section, name: str) -> str:
    """The text that `name` holds, or the file that `name_file` names."""
    inline, path = section.text(name), section.file(f"{name}_file")
    if inline and path:
        raise section.error(name, f"give either this or {name}_file")
    if not inline and not path:
        raise section.error(f"{name}_file", "is missing")
    try:
        return inline or read_text(path, MIB)
    except InputError as error:
        raise section.error(f"{name}_file", str(error)) from None


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """OpenSSL wants a path, and a key must not touch the disk."""
    with open(os.memfd_create("pem"), "wb") as file:
        file.write(text.encode(errors="replace") + b"\n")
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _load_certificate(context: ssl.SSLContext, section: Section) -> None:
    def no_password() -> bytes:
        raise section.error(
            _given_as(section, "key"), "the key is encrypted, and there is nobody to ask for its password"
        )

    certificate, key = _pem(section, "cert"), _pem(section, "key")
    try:
        with _as_file(certificate) as certificate_path, _as_file(key) as key_path:
            context.load_cert_chain(certificate_path, key_path, no_password)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise section.error(_given_as(section, "key"), "is not the certificate's key") from None
        cause = f" ({error.reason})" if error.reason else ""
        raise section.error(_given_as(section, "cert"), f"this or the key is not usable PEM{cause}") from None


def _set_client_policy(context: ssl.SSLContext, section: Section) -> None:
    policy = section.choice("client_auth_type", section.text("client_auth_type") or "NoClientCert", list(_CLIENT_AUTH))
    context.verify_mode = _CLIENT_AUTH[policy]
    key = _given_as(section, "client_ca")
    if context.verify_mode == ssl.CERT_NONE:
        if section.text(key):
            raise section.error(key, "has no effect without `client_auth_type: RequireAndVerifyClientCert`")
        return
    # An intermediate authority that is listed is trusted without its root, as in Go.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        with _as_file(_pem(section, "client_ca")) as path:
            context.load_verify_locations(path)
    except ssl.SSLError:
        raise section.error(key, "holds no PEM certificate") from None
