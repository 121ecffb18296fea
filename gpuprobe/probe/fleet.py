"""The snapshots of every host that a Prometheus scrapes, for `preflight --prometheus`."""

from __future__ import annotations

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Literal, NamedTuple
from urllib.parse import urlencode

import msgspec

from gpuprobe.backends.registry import VENDORS
from gpuprobe.errors import CannotTellError
from gpuprobe.probe import series
from gpuprobe.probe.access import OLDEST_READING, Access
from gpuprobe.probe.fetch import Reply, fetch
from gpuprobe.probe.series import Labels, Readings, own_label
from gpuprobe.snapshot import Origin, Snapshot
from gpuprobe.text import printable
from gpuprobe.units import MIB

LARGEST_REPLY = 512 * MIB
_ORIGINS: dict[str, Origin] = {"live": "prometheus", "what-if": "what-if"}
# `or` ignores metric names when it matches series, so the computed ones are told apart by this label.
_COMPUTED = "gpuprobe_computed"
# A daemon whose scrapes fail has no series. It is missed for this long.
_MISSED_FOR = "1h"
_MOST_NAMED = 3


def _computed(name: str, expression: str) -> str:
    return f'label_replace({expression}, "{_COMPUTED}", "{name}", "", "")'


def _query(*, kernels: bool) -> str:
    """One query, so that every value is from the same moment."""
    computed = (
        _computed(series.HOST_SCRAPED, f"timestamp({series.HOST_INFO})"),
        _computed(series.ADVANCING, f"idelta({series.LAST_SUCCESS}[{2 * OLDEST_READING}s]) > bool 0"),
        _computed(series.DOWN, f"up == 0 and on (job, instance) last_over_time({series.HOST_INFO}[{_MISSED_FOR}])"),
        _computed(series.AVAILABLE_SCRAPED, f"timestamp({series.AVAILABLE})"),
        _computed(series.MODE, f"{series.MODE} == 1"),
        _computed(series.CONDITION, f"{series.CONDITION} == 1"),
    )
    scraped = series.FOR_EVERY_JOB + (series.KERNEL_LIMITS if kernels else ())
    # Each `or` goes through all that stands before it, so the bulk comes last.
    return f'{" or ".join(computed)} or on ({_COMPUTED}) {{__name__=~"{"|".join(scraped)}"}}'


class _Sample(msgspec.Struct, gc=False):
    metric: Labels
    value: tuple[float, str]


class _Vector(msgspec.Struct, rename="camel"):
    result_type: Literal["vector"]
    result: list[_Sample]


class _Answer(msgspec.Struct):
    status: Literal["success"]
    data: _Vector
    warnings: list[str] = []


def _target_labels(host_info: Labels) -> Labels:
    """The labels that Prometheus puts on all of a daemon's series: host_info's, less the daemon's own."""
    own = {f"exported_{name}" if f"exported_{name}" in host_info else name for name in ("host", "origin", "version")}
    return {name: value for name, value in host_info.items() if name not in own}


class _Target:
    """One daemon, as one scrape job sees it."""

    def __init__(self, labels: Labels) -> None:
        self.host = own_label(labels, "host")
        self.origin = _ORIGINS.get(own_label(labels, "origin"), "replay")
        self.labels = _target_labels(labels)
        self.ambiguous = False
        # By UUID. What belongs to no device is under the empty one.
        self.readings: defaultdict[str, Readings] = defaultdict(Readings)


class _Host(NamedTuple):
    instance: str
    snapshot: Snapshot


def fleet_snapshots(
    url: str, access: Access, *, kernels: bool = True, warn: Callable[[str], object] = lambda _: None
) -> list[Snapshot]:
    """One snapshot for each host that is up and fresh, in order of name. Never empty. `warn` hears of the others.

    Without `kernels`, the limits that only kernel launches need are left unknown.
    """
    reply = fetch(url, f"/api/v1/query?{urlencode({'query': _query(kernels=kernels)})}", access, LARGEST_REPLY)
    with _collector_paused():
        return _snapshots(reply, warn)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large reply is half a million objects without a cycle, which the collector would walk again and again."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _snapshots(reply: Reply, warn: Callable[[str], object]) -> list[Snapshot]:
    try:
        samples = _samples(reply)
        targets = _targets(samples)
    except (ValueError, RecursionError) as error:
        raise CannotTellError(
            f"{reply.source} did not send a Prometheus answer: {printable(str(error)[:200])}"
        ) from None
    if not targets:
        raise CannotTellError(f"{reply.source} has no {series.HOST_INFO} series: it scrapes no daemon that is up")

    # A demonstration daemon must not be offered in place of real hosts, whatever state those are in.
    targets = [target for target in targets if target.origin == "prometheus"] or targets
    prometheus_now, now = samples[0].value[0], time.time()
    hosts = [host for target in targets if (host := _fresh_host(target, prometheus_now, now))]
    if not hosts:
        raise CannotTellError(
            f"every daemon that {reply.source} knows ({len(targets)}) is down, has no working backend, "
            f"or has no reading from the last {OLDEST_READING} s"
        )
    known = {target.labels.get("instance", "") for target in targets}
    known |= {sample.metric.get("instance", "") for sample in samples if sample.metric.get(_COMPUTED) == series.DOWN}
    if left_out := known - {host.instance for host in hosts}:
        warn(f"left out, being down or stale: {_counted(left_out)}")
    snapshots = _named_apart(_each_once(hosts))
    if partial := [snapshot.host for snapshot in snapshots if _has_unread_cards(snapshot)]:
        warn(f"a backend is down, so its GPUs were not judged, on {_counted(partial)}")
    return snapshots


def _counted(hosts: Collection[str]) -> str:
    names = ", ".join(printable(name[:100]) for name in sorted(hosts)[:_MOST_NAMED])
    return f"{len(hosts)} host{'s' * (len(hosts) > 1)} ({names}{', ...' * (len(hosts) > _MOST_NAMED)})"


def _has_unread_cards(snapshot: Snapshot) -> bool:
    states = {backend.name: backend.state for backend in snapshot.backends}
    by_vendor = (set(map(states.get, vendor.backends)) for vendor in VENDORS.values())
    return any("down" in found and "up" not in found for found in by_vendor)


def _samples(reply: Reply) -> list[_Sample]:
    answer = msgspec.json.decode(reply.body, type=_Answer)
    if answer.warnings:
        raise CannotTellError(f"{reply.source} may have answered in part: {printable(answer.warnings[0][:200])}")
    return answer.data.result


def _targets(samples: list[_Sample]) -> list[_Target]:
    """The samples, sorted by daemon and device. Raises ValueError on a value that is no number."""
    found = [_Target(sample.metric) for sample in samples if sample.metric.get("__name__") == series.HOST_INFO]
    # Job and instance need not be unique (several clusters in one store), so every target label counts,
    # but for those that a label of ours replaces on some series under `honor_labels`.
    names = sorted({"job", "instance"}.union(*(target.labels for target in found)) - series.OWN_LABELS)
    by_identity: dict[tuple[str | None, ...], _Target] = {}
    for target in found:
        first = by_identity.setdefault(tuple(map(target.labels.get, names)), target)
        first.ambiguous = first is not target

    every_label = itemgetter(*names)
    for sample in samples:
        labels = sample.metric
        metric = labels.get(_COMPUTED) or labels.get("__name__", "")
        if metric == series.HOST_SCRAPED:
            labels = _target_labels(labels)
        try:
            identity = every_label(labels)  # Much the quicker, and most fleets label all of their targets alike.
        except KeyError:
            identity = tuple(map(labels.get, names))
        if owner := by_identity.get(identity):
            uuid = "" if metric in series.OF_THE_HOST else labels.get("exported_uuid") or labels.get("uuid", "")
            owner.readings[uuid].add(metric, labels, float(sample.value[1]))
    return list(by_identity.values())


def _fresh_host(target: _Target, prometheus_now: float, now: float) -> _Host | None:
    own = target.readings.pop("", Readings())
    scraped = own.values.get(series.HOST_SCRAPED)
    if scraped is None or target.ambiguous or series.DOWN in own.values:
        return None
    age = prometheus_now - scraped  # both by Prometheus's clock
    backends = series.backends_from(own)
    # A page that something keeps serving after the daemon has stopped polling has a last success that stands still.
    # One that advances is fresh however wrong the host's clock is.
    fresh = [
        abs(scraped - (backend.last_success or 0)) + age <= OLDEST_READING or own.flag((series.ADVANCING, backend.name))
        for backend in backends
        if backend.state == "up"
    ]
    if abs(age) > OLDEST_READING or (target.origin == "prometheus" and not (fresh and all(fresh))):
        return None
    devices = filter(None, (series.device_from(uuid, readings, scraped) for uuid, readings in target.readings.items()))
    instance = target.labels.get("instance", "")
    snapshot = Snapshot(
        host=target.host or instance,
        time=now - age,
        origin=target.origin,
        devices=tuple(sorted(devices, key=lambda device: (device.index, device.uuid))),
        backends=backends,
        host_memory=series.host_memory_from(own),
    )
    return _Host(instance, snapshot)


def _each_once(hosts: list[_Host]) -> list[_Host]:
    """The newest view of each machine that several jobs, replicas or daemons report."""
    seen: set[tuple[str, str]] = set()
    kept = []
    for host in sorted(hosts, key=lambda host: -host.snapshot.time):
        snapshot = host.snapshot
        # Only NVIDIA's UUIDs are sure to differ between machines; others may be made from a PCI address.
        devices = {
            ("" if device.vendor == "nvidia" and snapshot.origin == "prometheus" else snapshot.host, device.uuid)
            for device in snapshot.devices
        }
        if seen.isdisjoint(devices):
            seen |= devices
            kept.append(host)
    return kept


def _named_apart(hosts: list[_Host]) -> list[Snapshot]:
    """Machines that share a host name get their address too, so that a verdict says which is meant."""
    uses = Counter(host.snapshot.host for host in hosts)
    snapshots = (
        msgspec.structs.replace(snapshot, host=f"{snapshot.host} ({instance})") if uses[snapshot.host] > 1 else snapshot
        for instance, snapshot in hosts
    )
    return sorted(snapshots, key=lambda snapshot: snapshot.host)
