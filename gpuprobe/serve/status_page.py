"""The page at `/`: one host at a glance, with no script and nothing fetched from elsewhere."""

from __future__ import annotations

import html
import time
from collections.abc import Iterable

from gpuprobe import __version__
from gpuprobe.serve.messages import Response
from gpuprobe.snapshot import Backend, Device, Snapshot
from gpuprobe.text import printable
from gpuprobe.units import format_size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_TONES = {"up": "good", "down": "bad"}


def status_page(snapshot: Snapshot) -> Response:
    host = _text(snapshot.host)
    read = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(snapshot.time))
    replay = (
        "" if snapshot.origin == "live" else '<p class="notice">Replayed from a file. These are not live readings.</p>'
    )
    devices = "".join(map(_device, snapshot.devices))
    divided = "".join(map(_divided_card, snapshot.cards))
    nothing = "<p>No device has a fresh reading. <code>gpuprobe doctor</code> says why.</p>"
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>gpuprobe on {host}</title>
<meta name="viewport" content="width=device-width"><meta http-equiv="refresh" content="5">
<link rel="icon" href="data:,"><style>{_STYLE}</style>
<header><h1>{host}</h1><p class="faint">gpuprobe {__version__} · read at {read}</p>
<nav><a href="metrics">Metrics</a> <a href="api/v1/devices">JSON</a> <a href="readyz">Readiness</a></nav></header>
<main>{replay}<h2>Devices</h2>{f'<div class="cards">{devices}</div>' if devices else nothing}
{divided and f'<h2>Divided cards</h2><div class="cards">{divided}</div>'}
<h2>Backends</h2><table>{"".join(map(_backend, snapshot.backends))}</table></main></html>
"""
    return Response(200, page.encode(), "text/html; charset=utf-8", (("Content-Security-Policy", _POLICY),))


def _text(text: str) -> str:
    return html.escape(printable(text))


def _badge(word: str, tone: str) -> str:
    return f'<span class="badge {tone}">{word}</span>'


def _backend(backend: Backend) -> str:
    state = _badge(backend.state, _TONES.get(backend.state, ""))
    detail = _text(backend.detail or "")
    return f'<tr><th>{_text(backend.name)}</th><td>{state}</td><td class="faint">{detail}</td></tr>'


def _health(device: Device) -> str:
    if not device.up:
        return _badge("no answer", "bad")
    if device.healthy is None:
        return ""
    return _badge("healthy", "good") if device.healthy else _badge("unhealthy", "bad")


def _device(device: Device) -> str:
    problems = filter(None, (*device.problems, *device.warnings, device.lease_problem))
    return (
        f"<section><h3>{'GPU' if device.type == 'gpu' else 'Device'} {device.index}{_health(device)}</h3>"
        f"<p>{_text(device.name)}</p>"
        f'<p class="faint uuid">{_text(device.uuid)}</p>{_memory(device)}'
        f"<p>{' · '.join(_readings(device))}</p>"
        f"{''.join(map(_problem, problems))}{_processes(device)}</section>"
    )


def _divided_card(card: Device) -> str:
    return (
        f'<section><h3>GPU {card.index}</h3><p>{_text(card.name)}</p><p class="faint uuid">{_text(card.uuid)}</p>'
        f"<p>{' · '.join(_readings(card))}</p></section>"
    )


def _problem(problem: str) -> str:
    return f'<p class="bad">{_text(problem)}</p>'


def _memory(device: Device) -> str:
    total, free = device.total_bytes, device.free_bytes
    if not total or free is None:
        return '<p class="faint">Free memory is unknown.</p>'
    unclaimed = min(free, device.unclaimed_bytes or 0)
    promised = f"<br>{format_size(unclaimed)} of that is leased" if unclaimed else ""
    return (
        f'<div class="bar"><i style="width:{(total - free) / total:.1%}"></i>'
        f'<i class="leased" style="width:{unclaimed / total:.1%}"></i></div>'
        f"<p><b>{format_size(free)} free</b> of {format_size(total)}{promised}</p>"
    )


def _readings(device: Device) -> Iterable[str]:
    if device.utilization_ratio is not None:
        yield f"{device.utilization_ratio:.0%} busy"
    if device.temperature_celsius is not None:
        yield f"{device.temperature_celsius:.0f} °C"
    if device.power_watts is not None:
        cap = "" if device.power_limit_watts is None else f" of {device.power_limit_watts:.0f}"
        yield f"{device.power_watts:.0f}{cap} W"
    if device.compute_mode not in (None, "default"):
        yield f"{device.compute_mode} mode"


def _processes(device: Device, most: int = 5) -> str:
    processes = sorted(device.processes or (), key=lambda process: -(process.used_bytes or 0))
    rows = [
        f'<tr><td>{_text(process.name or "?")} <span class="faint">{process.pid}</span></td>'
        f'<td>{_text(process.user or "")}</td><td class="size">{format_size(process.used_bytes)}</td></tr>'
        for process in processes[:most]
    ]
    if len(processes) > most:
        rows.append(f'<tr><td class="faint" colspan="3">and {len(processes) - most} more</td></tr>')
    return f"<table>{''.join(rows)}</table>" if rows else ""


_STYLE = """
:root { color-scheme: light dark; --line: #8884; --good: #1a7f37; --bad: #cf222e; --used: #3573d6 }
@media (prefers-color-scheme: dark) { :root { --good: #57d06b; --bad: #ff7b72; --used: #6ca4f8 } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 1.5rem auto; padding: 0 1rem }
h1, h3, p, td { overflow-wrap: anywhere }
h1, p { margin: .25rem 0 }
h2 { font-size: 1.1rem; margin: 1.5rem 0 .5rem }
h3 { font-size: 1rem; margin: 0; display: flex; justify-content: space-between; align-items: start; gap: .5rem }
nav a { margin-right: .75rem }
.cards { display: grid; gap: .75rem; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)) }
section, .notice { border: 1px solid var(--line); border-radius: 8px; padding: .75rem }
section table { width: 100%; margin-top: .5rem; border-top: 1px solid var(--line); font-size: .9rem }
th, td { text-align: left; vertical-align: top; padding: .15rem .75rem .15rem 0 }
.size { text-align: right; padding-right: 0; white-space: nowrap }
.notice { background: #d4a72c33; margin-top: 1rem }
.faint { opacity: .7 }
.uuid { font: .75rem ui-monospace, monospace }
.good { color: var(--good) }
.bad { color: var(--bad) }
.badge { border: 1px solid; border-radius: 1em; padding: 0 .6em; font-size: .8rem; font-weight: 400; white-space: pre }
.bar { display: flex; height: .6rem; margin-top: .6rem; border-radius: 4px; overflow: hidden; background: var(--line) }
.bar i { background: var(--used) }
.bar .leased { opacity: .45 }
"""
