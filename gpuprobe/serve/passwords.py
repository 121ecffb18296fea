"""Basic authentication against bcrypt hashes."""

from __future__ import annotations

import binascii
import os
from hashlib import blake2b

import bcrypt

from gpuprobe.serve.messages import Request, Response, plain
from gpuprobe.serve.server import Handler
from gpuprobe.serve.work_queue import Deferred, WorkQueue

_CHALLENGE = plain(401, "a user name and password are needed", ("WWW-Authenticate", 'Basic realm="gpuprobe"'))
_BCRYPT_READS = 72
_MOST_REMEMBERED = 1024
_QUEUE = WorkQueue("passwords")


class Passwords:
    """A hash takes tens of milliseconds, so it runs in a queue, and only the first time that credentials are seen."""

    def __init__(self, users: dict[str, str], handler: Handler) -> None:
        self._hashes = {name.encode(): hashed.encode() for name, hashed in users.items()}
        self._handler = handler
        self._secret = os.urandom(32)
        # Apart, so that a flood of wrong passwords cannot push out the right ones.
        self._right: set[bytes] = set()
        self._wrong: set[bytes] = set()

    def __call__(self, request: Request) -> Response | Deferred:
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        try:
            credentials = binascii.a2b_base64(encoded) if scheme.lower() == "basic" else b""
        except ValueError:
            return _CHALLENGE
        digest = blake2b(credentials, key=self._secret, digest_size=32).digest()
        if digest in self._right:
            return self._handler(request)
        if digest in self._wrong or b":" not in credentials:
            return _CHALLENGE
        return Deferred(_QUEUE, lambda: self._handler(request) if self._check(credentials, digest) else _CHALLENGE)

    def _check(self, credentials: bytes, digest: bytes) -> bool:
        if digest in self._right or digest in self._wrong:
            return digest in self._right
        user, _, password = credentials.partition(b":")
        # An unknown user costs a hash too, or timing would tell which names exist.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        right = b"\0" not in password and bcrypt.checkpw(password[:_BCRYPT_READS], hashed) and user in self._hashes
        remembered = self._right if right else self._wrong
        if len(remembered) >= _MOST_REMEMBERED:
            remembered.clear()
        remembered.add(digest)
        return right
