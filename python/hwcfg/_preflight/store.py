"""Opens torch.distributed's store, through which the ranks meet and start their collectives."""

import datetime
import os
from collections.abc import Callable
from typing import Any, Protocol


class ExchangeError(Exception):
    """The store cannot be used. The text is a clause that says why."""


class Store(Protocol):
    """The part of torch.distributed.Store that the exchange uses."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


def store_address() -> tuple[str, int]:
    port = os.environ["MASTER_PORT"].strip()
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port[:40]!r}")
    return os.environ["MASTER_ADDR"], int(port)


def torch_store(seconds: float, *, serve: bool) -> Callable[[], Any]:
    """A function that opens the store at MASTER_ADDR and MASTER_PORT."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # or each retry prints a stack
    try:
        from torch.distributed import TCPStore
    except (ImportError, OSError) as error:
        raise ExchangeError(f"torch.distributed cannot be imported ({error})") from None
    address, timeout = store_address(), datetime.timedelta(seconds=seconds)
    return lambda: TCPStore(*address, is_master=serve, timeout=timeout, wait_for_workers=False)
