"""Puts a web configuration in force, and again when it or a certificate changes on disk."""

from __future__ import annotations

import os

from gpuprobe.errors import InputError
from gpuprobe.serve.server import Log, Server
from gpuprobe.serve.web_config import WebConfig, read_web_config


def _stamp(path: str) -> tuple[int, ...]:
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns


class WebConfigWatcher:
    def __init__(self, path: str, server: Server, log: Log) -> None:
        self._path = path
        self._server = server
        self._log = log
        self._routes = server.handler
        self._problem: str | None = None
        self._stamps = {path: _stamp(path)}
        self._apply(read_web_config(path))

    def _apply(self, config: WebConfig) -> None:
        self.config = config
        self._stamps = {path: self._stamps.get(path) or _stamp(path) for path in config.files}
        self._server.headers = config.headers
        if config.users:
            from gpuprobe.serve.passwords import Passwords

            self._server.handler = Passwords(config.users, self._routes)
        if config.tls:
            self._server.secure(config.tls.wrap)

    def refresh(self) -> None:
        stamps = {path: _stamp(path) for path in self._stamps}
        # After a failure, the remedy may be in a file that is not watched yet.
        if stamps == self._stamps and self._problem is None:
            return
        self._stamps = stamps
        try:
            config = read_web_config(self._path)
            # A file that is being written may be empty, and must not open the daemon to all.
            if bool(config.tls) != bool(self.config.tls) or (self.config.users and not config.users):
                raise InputError("turning TLS on or off, or removing every user, takes a restart", file=self._path)
        except InputError as error:
            if str(error) != self._problem:
                self._log(f"the web configuration stays as it was: {error}")
            self._problem = str(error)
            return
        self._problem = None
        self._apply(config)
        self._log(f"reloaded {self._path}")
