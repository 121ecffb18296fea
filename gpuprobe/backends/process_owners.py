"""Whose a process is: its user, container, Kubernetes pod and Slurm job. Its command line is never read."""

from __future__ import annotations

import codecs
import os
import pwd
import re
import time

from gpuprobe.backends.base import listing, read_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading

# The kernel gives the first PID namespace, whose PIDs drivers report, this fixed number.
_HOST_NAMESPACE = 0xEFFFFFFC
# A process may rename itself, or be moved to another cgroup.
_REMEMBER_SECONDS = 30
_GPU_MAPPINGS = (b"/dev/nvidia", b"/libcuda.so", b"/dev/kfd", b"/dev/dri/")


class ProcessOwners:
    def __init__(self, proc: str = "/proc", logs: str = "/var/log") -> None:
        self._proc, self._logs = proc, logs
        self._now: dict[int, tuple[float, Reading]] = {}
        self._before: dict[int, tuple[float, Reading]] = {}
        self._pods: dict[str, dict[str, str]] | None = None
        self._time = time.monotonic()
        self._users: dict[int, str] = {}
        try:
            self._in_container = os.stat(f"{proc}/self/ns/pid").st_ino != _HOST_NAMESPACE
        except OSError:
            self._in_container = True

    def next_poll(self) -> None:
        """Forget each process that the last poll did not list, since its PID may be used again."""
        self._before, self._now, self._pods = self._now, {}, None
        self._time = time.monotonic()

    def process(self, pid: int, used_bytes: int | None) -> Reading:
        entry = self._before.get(pid)
        if entry is None or self._time > entry[0]:
            # Spread by PID, so that no one poll has to read them all again.
            expires = self._time + _REMEMBER_SECONDS + pid % _REMEMBER_SECONDS
            entry = self._before[pid] = expires, {"pid": pid, **self._identify(f"{self._proc}/{pid}")}
        self._now[pid] = entry
        return {**entry[1], "used_bytes": used_bytes}

    def _identify(self, folder: str) -> Reading:
        uid = re.search(rb"^Uid:\s+(\d+)", read_bytes(f"{folder}/status") or b"", re.MULTILINE)
        # In a container the driver may give the host's PIDs, which match strangers here by chance.
        if not uid or (self._in_container and not _maps_a_gpu(folder)):
            return {}
        facts = cgroup_owners((read_bytes(f"{folder}/cgroup") or b"").decode(errors="replace"))
        if "pod" in facts:
            facts |= self._kubernetes_names(facts["pod"], facts.get("container", ""))
        return {"name": _name(read_bytes(f"{folder}/comm") or b""), "user": self._user(int(uid[1])), **facts}

    def _user(self, uid: int) -> str:
        if uid not in self._users:
            try:
                self._users[uid] = pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
            except KeyError:
                return str(uid)
        return self._users[uid]

    def _kubernetes_names(self, pod: str, container: str) -> dict[str, str]:
        """`pod` as namespace/name, and `container_name`, as far as the names of the kubelet's logs give them."""
        if self._pods is None:
            self._pods = {}
            for name in listing(f"{self._logs}/pods"):
                if found := re.fullmatch(r"([\w.-]+)_([\w.-]+)_([\w-]+)", name, re.ASCII):
                    self._pods[found[3]] = {"pod": f"{found[1]}/{found[2]}"}
            for name in listing(f"{self._logs}/containers"):
                if found := re.fullmatch(r"([\w.-]+)_([\w.-]+)_([\w-]+)-([0-9a-f]{64})\.log", name, re.ASCII):
                    self._pods[found[4][:12]] = {"pod": f"{found[2]}/{found[1]}", "container_name": found[3]}
        return self._pods.get(container) or self._pods.get(pod, {})


def cgroup_owners(cgroups: str) -> dict[str, str]:
    """What /proc/PID/cgroup says, under cgroup v1 or v2, with the systemd driver or without."""
    owners = {}
    # The last is the innermost, where one container runs in another.
    if containers := re.findall(r"[/:-]([0-9a-f]{64})(?=\.scope|/|$)", cgroups, re.MULTILINE):
        owners["container"] = containers[-1][:12]
    if pods := re.findall(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b", cgroups):
        owners["pod"] = pods[-1].replace("_", "-")
    if job := re.search(r"slurm[^\n]*/job_([0-9]+)\b|slurmstepd\.scope/(s[0-9A-Z]{13})\b", cgroups):
        owners["slurm_job"] = job[1] or job[2]
    return owners


def _name(comm: bytes) -> str | None:
    try:
        # The kernel cuts a name at 15 bytes, perhaps inside a character.
        return codecs.utf_8_decode(comm.removesuffix(b"\n"), "strict", False)[0] or None
    except UnicodeDecodeError:
        return None


def _maps_a_gpu(folder: str) -> bool:
    try:
        with open(f"{folder}/maps", "rb") as maps:
            return any(mark in line for line in maps for mark in _GPU_MAPPINGS)
    except OSError:
        return False
