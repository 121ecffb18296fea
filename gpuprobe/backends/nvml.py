"""NVIDIA cards and their MIG slices, through NVML."""

from __future__ import annotations

import time

from gpuprobe.backends import nvml_fields as fields
from gpuprobe.backends import pci
from gpuprobe.backends.base import AbsentError, DownError
from gpuprobe.backends.nvml_binding import MISMATCH, CardError, ask, error_code, nv
from gpuprobe.backends.process_owners import ProcessOwners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request

# NVML does not notice that a card has come back until it is initialised again.
_REINITIALISE_SECONDS = 30
_MOST_EVENTS = 256


class Card:
    """What is read once of a card."""

    def __init__(self, handle: object, index: int, driver_version: str | None) -> None:
        place = ask(nv.nvmlDeviceGetPciInfo, handle)
        capability = ask(nv.nvmlDeviceGetCudaComputeCapability, handle)
        address = pci.address(place.domain, place.bus, place.device) if place else None
        self.identity = _unidentified(index) | {
            "uuid": ask(nv.nvmlDeviceGetUUID, handle) or f"NVIDIA-{address or index}",
            "name": ask(nv.nvmlDeviceGetName, handle) or "unknown",
            "pci_bus_id": address,
            "architecture": "sm_{}{}".format(*capability) if capability and 0 < capability[0] < 100 else None,
            "driver_version": driver_version,
        }
        self.key = _key(handle)
        self.folder = f"{pci.DEVICES}/{address}"
        self.may_sleep = bool(address) and pci.may_sleep(self.folder)


class Reader:
    def __init__(self, request: Request) -> None:
        self._watching = request.get("watch", False)
        self._owners = ProcessOwners()
        memory = request.get("memory") or {}
        # Index -> who a card's devices were, so that a lost card keeps its name.
        self._last_seen: dict[int, list[Reading]] = memory.get("last_seen", {})
        self._xids: dict[str, Reading] = memory.get("xids", {})
        self._initialise()

    def _initialise(self) -> None:
        try:
            nv.nvmlInit()
        except nv.NVMLError as error:
            raise _start_failure(error.value, str(error)) from None
        self._driver_version = ask(nv.nvmlSystemGetDriverVersion)
        self._events = ask(nv.nvmlEventSetCreate) if self._watching else None
        self._cards: dict[int, Card] = {}
        self._count = 0
        self._faulty_since: float | None = None

    def answer(self, request: Request) -> Reading:
        if self._faulty_since and time.monotonic() > self._faulty_since + _REINITIALISE_SECONDS:
            ask(nv.nvmlShutdown)
            self._initialise()
        self._owners.next_poll()
        self._count_xids()
        if (count := ask(nv.nvmlDeviceGetCount)) is None:
            raise DownError("NVML cannot count the cards")
        if count != self._count:
            self._count, self._cards = count, {}
            # Once a card has been removed, an index may mean another.
            if max(self._last_seen, default=0) >= count:
                self._last_seen = {}
        found = [self._devices_at(index, request) for index in range(count)]
        devices = [device | self._xids.get(device["uuid"], {}) for card in found for device in card]
        if not count:
            raise _nothing_usable("the NVIDIA driver has no cards", may_arrive=True)
        denied = found.count([])
        detail = f"no permission to use {denied} of {count} cards" if denied else None
        if not devices:
            raise DownError(detail)
        faulty = not all(device.get("up", True) for device in devices)
        self._faulty_since = (self._faulty_since or time.monotonic()) if faulty else None
        return {"devices": devices, "detail": detail, "memory": {"last_seen": self._last_seen, "xids": self._xids}}

    def _devices_at(self, index: int, request: Request) -> list[Reading]:
        card = self._cards.get(index)
        if card and self._watching and card.may_sleep and pci.is_asleep(card.folder):
            return [card.identity | {"problems": [pci.ASLEEP]}]
        try:
            try:
                handle = nv.nvmlDeviceGetHandleByIndex(index)
            except nv.NVMLError as error:
                # CUDA does not number the cards that this process may not open.
                if error_code(error) == nv.NVML_ERROR_NO_PERMISSION:
                    return []
                raise CardError(f"NVML cannot open it: {error}") from None
            if card is None or card.key != _key(handle):
                card = self._cards[index] = Card(handle, index, self._driver_version)
                self._last_seen[index] = [card.identity]
                if self._events:
                    ask(nv.nvmlDeviceRegisterEvents, handle, nv.nvmlEventTypeXidCriticalError, self._events)
            return self._read_card(handle, card.identity, request)
        except CardError as error:
            state = {"up": False, "healthy": False, "problems": [str(error)]}
            return [identity | state for identity in self._last_seen.get(index) or [_unidentified(index)]]

    def _read_card(self, handle: object, identity: Reading, request: Request) -> list[Reading]:
        mode = ask(nv.nvmlDeviceGetMigMode, handle)
        sliced = mode is not None and mode[0] == nv.NVML_DEVICE_MIG_ENABLE
        parts = _slices(handle, identity) if sliced else [(handle, identity)]
        self._last_seen[identity["index"]] = [who for _, who in parts] or [identity]
        ecc = fields.ecc_errors(handle)
        faults = fields.faults(handle, ecc)
        if not parts:
            return [identity | {"healthy": False, "problems": [*faults, "MIG is on, and it has no slice to use"]}]
        devices = []
        for part, who in parts:
            device = who | {"healthy": not faults, "compute_mode": fields.compute_mode(part)}
            if not sliced:
                device |= {"ecc_errors": ecc, **(fields.sensors(part) if request.get("sensors") else {})}
            # Memory comes last, so that whatever a listed process holds has left `free`.
            device["processes"] = fields.processes(part, self._owners)
            memory = fields.memory(part, who)
            devices.append(device | memory | {"problems": [*faults, *memory.get("problems", ())]})
        return devices

    def _count_xids(self) -> None:
        for _ in range(_MOST_EVENTS if self._events else 0):
            try:
                event = nv.nvmlEventSetWait(self._events, 0)
            except nv.NVMLError:
                return
            for index, card in self._cards.items():
                if card.key == _key(event.device):
                    # On a sliced card the first slice carries the count, so that it is counted once.
                    record = self._xids.setdefault(self._last_seen[index][0]["uuid"], {"xid_errors": {}})
                    code = str(event.eventData)
                    record["xid_errors"][code] = record["xid_errors"].get(code, 0) + 1
                    record["last_xid"] = event.eventData


def _slices(card: object, identity: Reading) -> list[tuple[object, Reading]]:
    """Asked afresh each time, since a slice's handle goes stale when the card is cut up again."""
    found: list[tuple[object, Reading]] = []
    for position in range(ask(nv.nvmlDeviceGetMaxMigDeviceCount, card) or 0):
        handle = ask(nv.nvmlDeviceGetMigDeviceHandleByIndex, card, position)
        if handle and (uuid := ask(nv.nvmlDeviceGetUUID, handle)):
            name = ask(nv.nvmlDeviceGetName, handle) or f"{identity['name']} MIG"
            # The compute instances of one GPU instance share its memory.
            instance = ask(nv.nvmlDeviceGetGpuInstanceId, handle)
            group = None if instance is None else f"{identity['uuid']}/{instance}"
            own = {"uuid": uuid, "name": name, "parent_uuid": identity["uuid"], "memory_group": group}
            found.append((handle, identity | own))
    return found


def _unidentified(index: int) -> Reading:
    return {"uuid": f"NVIDIA-{index}", "index": index, "name": "unknown", "vendor": "nvidia"}


def _key(handle: object) -> bytes:
    """A handle's address, by which handles can be compared."""
    return bytes(handle)  # type: ignore[call-overload,no-any-return]


def _start_failure(code: int, message: str) -> Exception:
    if code == nv.NVML_ERROR_LIBRARY_NOT_FOUND:
        return _nothing_usable("libnvidia-ml.so.1 was not found", may_arrive=False)
    if code == nv.NVML_ERROR_DRIVER_NOT_LOADED:
        return _nothing_usable("the NVIDIA driver is not loaded", may_arrive=True)
    return DownError(MISMATCH if code == nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH else f"NVML did not start: {message}")


def _nothing_usable(detail: str, *, may_arrive: bool) -> Exception:
    """A failure only if the bus has a card that is not given to another driver, such as nouveau or vfio-pci."""
    if any(driver in (None, "nvidia") for driver in pci.cards(pci.NVIDIA).values()):
        return DownError(f"there is an NVIDIA card, but {detail}")
    return AbsentError(detail, may_arrive=may_arrive)
