"""Passes the ranks' entries to rank 0, as JSON through torch.distributed's store."""

import contextlib
import datetime
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from hwcfg._facts.launcher import Place

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 5.0
# torchrun ends a dead rank's neighbours with SIGTERM, and kills them 30 s later.
_SECONDS_AFTER_SIGTERM = 15.0


class ExchangeError(Exception):
    """The store cannot be used. The text is a clause that says why."""


def is_possible(place: Place) -> bool:
    named = all(os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT"))
    return named and place.launcher == "torchrun" and place.world_size > 1


class Exchange:
    """Every wait has a deadline, which SIGTERM brings forward, so the survivors still answer."""

    def __init__(self, place: Place, seconds: float) -> None:
        self._place, self._seconds = place, seconds
        self._last_moment = float("inf")
        self._store: Any = None
        self.is_stuck = False  # a thread is still inside torch, which an orderly exit would abort
        port = os.environ["MASTER_PORT"].strip()
        if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
            raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port[:40]!r}")
        self._address = os.environ["MASTER_ADDR"], int(port)
        signal.signal(signal.SIGTERM, self._hurry)

    def _hurry(self, *_: object) -> None:
        self._last_moment = min(self._last_moment, time.monotonic() + _SECONDS_AFTER_SIGTERM)

    def _bounded(self, work: Callable[[], Any], seconds: float) -> Any:
        """The store's own time-outs do not cover a server that is frozen or cut off."""
        outcome: dict[str, Any] = {}

        def attempt() -> None:
            try:
                outcome["value"] = work()
            except (RuntimeError, OSError, ValueError) as error:
                outcome["error"] = str(error).partition("\n")[0]

        thread = threading.Thread(target=attempt, daemon=True)
        deadline = time.monotonic() + seconds
        thread.start()
        while thread.is_alive():
            if time.monotonic() > min(deadline, self._last_moment + _PARTING_SECONDS):
                self.is_stuck = True
                outcome["error"] = "no answer came in time"
                break
            thread.join(_POLL_SECONDS)
        if "error" in outcome:
            raise ExchangeError(
                "the store at {}:{} failed: {}".format(*self._address, outcome["error"])
            )
        return outcome["value"]

    def connect(self) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # or each retry prints a stack
        try:
            from torch.distributed import PrefixStore, TCPStore
        except ImportError as error:
            raise ExchangeError(f"torch.distributed cannot be imported ({error})") from None
        agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        prefix = f"hwcfg/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

        def open_store() -> Any:
            store = TCPStore(
                *self._address,
                is_master=self._place.rank == 0 and not agent_hosts,
                timeout=datetime.timedelta(seconds=self._seconds),
                wait_for_workers=False,
            )
            return PrefixStore(prefix, store)

        self._store = self._bounded(open_store, self._seconds)

    def send(self, entry: dict[str, Any]) -> None:
        def put() -> None:
            self._store.set(f"entry/{entry['rank']}", json.dumps(entry))

        self._bounded(put, self._seconds)

    def receive(self, ranks: Iterable[int], into: dict[int, Any], share: float = 1.0) -> None:
        """Adds those ranks' entries that arrive within a share of the deadline."""
        pending, deadline = set(ranks), time.monotonic() + share * self._seconds

        def poll() -> None:
            for rank in [rank for rank in pending if self._store.check([f"entry/{rank}"])]:
                into[rank] = json.loads(self._store.get(f"entry/{rank}"))
                pending.remove(rank)

        while True:
            self._bounded(poll, self._seconds)
            if not pending or time.monotonic() > min(deadline, self._last_moment):
                return
            time.sleep(_POLL_SECONDS)

    def announce(self, status: int, listeners: int) -> None:
        """Stays a moment for the others to hear, as the store may end with this process."""

        def tell() -> None:
            self._store.set("status", str(status))
            deadline = time.monotonic() + _PARTING_SECONDS
            while self._store.add("heard", 0) < listeners and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

        if self._store is not None and not self.is_stuck:
            with contextlib.suppress(ExchangeError):
                self._bounded(tell, 2 * _PARTING_SECONDS)

    def await_status(self) -> int:
        """A rank that left earlier, with a failure, would have torchrun end the others."""
        seconds = 2 * self._seconds + _PARTING_SECONDS  # rank 0 may have started later

        def listen() -> int:
            self._store.wait(["status"], datetime.timedelta(seconds=seconds))
            status = int(self._store.get("status"))
            with contextlib.suppress(RuntimeError):
                self._store.add("heard", 1)
            return status

        return int(self._bounded(listen, seconds))
