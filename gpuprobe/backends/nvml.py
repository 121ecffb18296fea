"""NVIDIA cards and their MIG slices, through NVML."""

from __future__ import annotations

import time

from gpuprobe.backends import pci
from gpuprobe.backends.base import AbsentError, DownError
from gpuprobe.backends.nvml_binding import MISMATCH, CardError, ask, error_code, nv
from gpuprobe.backends.nvml_card import Card, unidentified
from gpuprobe.backends.process_owners import ProcessOwners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request

# NVML does not notice that a card has come back until it is initialised again.
_REINITIALISE_SECONDS = 30
_MOST_EVENTS = 256
# An XID stays active this long on a card that it left healthy, so that a scrape sees it.
_ACTIVE_XID_SECONDS = 300


class Reader:
    def __init__(self, request: Request) -> None:
        self._watching = request.get("watch", False)
        self._owners = ProcessOwners()
        memory = request.get("memory") or {}
        # Index -> the identities of a card and its slices, so that a lost card keeps its name.
        self._last_seen: dict[int, list[Reading]] = memory.get("last_seen", {})
        # By the card's UUID.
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
        found = [self._card_at(index, request) for index in range(count)]
        for whole, *_ in filter(None, found):
            whole |= self._xids_of(whole)
        devices = [device for card in found for device in card[1:] or card]
        if not count:
            raise _nothing_usable("the NVIDIA driver has no cards", may_arrive=True)
        denied = found.count([])
        detail = f"no permission to use {denied} of {count} cards" if denied else None
        if not devices:
            raise DownError(detail)
        faulty = not all(device.get("up", True) for device in devices)
        self._faulty_since = (self._faulty_since or time.monotonic()) if faulty else None
        return {
            "devices": devices,
            "cards": [card[0] for card in found if card[1:]],
            "detail": detail,
            "memory": {"last_seen": self._last_seen, "xids": self._xids},
        }

    def _card_at(self, index: int, request: Request) -> list[Reading]:
        """The whole card and then its slices, or nothing if this process may not use it."""
        card = self._cards.get(index)
        if card and self._watching and card.may_sleep and pci.is_asleep(card.folder):
            card.forget_readings()
            return [card.identity | {"problems": [pci.ASLEEP]}]
        try:
            try:
                handle = nv.nvmlDeviceGetHandleByIndex(index)
            except nv.NVMLError as error:
                # CUDA does not number the cards that this process may not open.
                if error_code(error) == nv.NVML_ERROR_NO_PERMISSION:
                    return []
                raise CardError(f"NVML cannot open it: {error}") from None
            if card is None or _key(card.handle) != _key(handle):
                card = self._cards[index] = Card(handle, index, self._driver_version)
                self._last_seen[index] = [card.identity]
                self._watch_xids(card)
            found = card.read(request, self._owners)
        except CardError as error:
            if card:
                card.forget_readings()
            state = {"up": False, "healthy": False, "problems": [str(error)]}
            return [identity | state for identity in self._last_seen.get(index) or [unidentified(index)]]
        self._last_seen[index] = [card.identity, *card.slices]
        return found

    def _watch_xids(self, card: Card) -> None:
        if self._events:
            try:
                nv.nvmlDeviceRegisterEvents(card.handle, nv.nvmlEventTypeXidCriticalError, self._events)
            except nv.NVMLError as error:
                error_code(error)
            else:
                self._xids.setdefault(card.identity["uuid"], {"xid_errors": {}, "xid_times": {}, "active_xid": 0})

    def _count_xids(self) -> None:
        for _ in range(_MOST_EVENTS if self._events else 0):
            try:
                event = nv.nvmlEventSetWait(self._events, 0)
            except nv.NVMLError:
                return
            for card in self._cards.values():
                if _key(card.handle) == _key(event.device) and (record := self._xids.get(card.identity["uuid"])):
                    code = str(event.eventData)
                    record["xid_errors"][code] = record["xid_errors"].get(code, 0) + 1
                    record["xid_times"][code] = time.time()
                    record |= {"last_xid": event.eventData, "active_xid": event.eventData, "faulty": False}

    def _xids_of(self, whole: Reading) -> Reading:
        """The card's XID fields. The last XID stops being active once the card has recovered."""
        record = self._xids.get(whole["uuid"], {})
        if code := record.get("active_xid"):
            if not whole.get("up", True) or any(whole.get("conditions", {}).values()):
                record["faulty"] = True
            elif record["faulty"] or time.time() > record["xid_times"][str(code)] + _ACTIVE_XID_SECONDS:
                record["active_xid"] = 0
        return record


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
