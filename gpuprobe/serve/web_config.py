"""The Prometheus exporter-toolkit's web configuration. Every setting is either obeyed or refused."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuprobe.job.document import read_document
from gpuprobe.serve.config_section import Section
from gpuprobe.serve.tls import Tls, read_tls

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
# Header -> the values that it may have, where those are few.
_HEADERS: dict[str, tuple[str, ...]] = {
    "Content-Security-Policy": (),
    "Strict-Transport-Security": (),
    "X-Content-Type-Options": ("nosniff",),
    "X-Frame-Options": ("deny", "sameorigin"),
    "X-XSS-Protection": (),
}


class WebConfig(NamedTuple):
    tls: Tls | None
    users: dict[str, str]  # name -> bcrypt hash
    headers: dict[str, str]
    # The file itself and those that it names.
    files: tuple[str, ...]


def read_web_config(path: str) -> WebConfig:
    document = read_document(path)
    known = ("tls_server_config", "http_server_config", "basic_auth_users")
    top = Section(document, (), document.data, known, ("rate_limit",))
    http = top.section("http_server_config", ("http2", "headers"))
    if http.flag("http2", default=False):
        raise http.error("http2", "gpuprobe speaks only HTTP/1.1; set this to false, or remove it")
    tls = read_tls(top) if "tls_server_config" in top.names() else None
    return WebConfig(tls, _users(top), _headers(http), (path, *(tls.files if tls else ())))


def _users(top: Section) -> dict[str, str]:
    section = top.section("basic_auth_users", None)
    users = {name: section.text(name) for name in section.names()}
    for name, hashed in users.items():
        if ":" in name:
            raise section.error(name, "a user name cannot hold a colon")
        if not _BCRYPT.fullmatch(hashed):
            raise section.error(name, "is not a bcrypt hash; make one with `htpasswd -nBC 10 NAME`")
    return users


def _headers(http: Section) -> dict[str, str]:
    section = http.section("headers", list(_HEADERS))
    headers = {}
    for name in section.names():
        if value := section.text(name):
            if not (value.isascii() and value.isprintable()):
                raise section.error(name, "must be one line of ASCII")
            headers[name] = section.choice(name, value, _HEADERS[name]) if _HEADERS[name] else value
    return headers
