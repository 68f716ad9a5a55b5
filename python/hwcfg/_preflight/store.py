"""Opens the torch.distributed store, which the ranks use to exchange results and to rendezvous."""

import datetime
import os
from collections.abc import Callable
from typing import Any, Protocol

# The store's host and port, which torch calls MASTER_ADDR and MASTER_PORT.
Address = tuple[str, int]


class ExchangeError(Exception):
    """The store cannot be used. The message is a clause that gives the reason."""


class Store(Protocol):
    """The part of torch.distributed.Store that the exchange uses."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


def launcher_serves_store() -> bool:
    """Returns True if torchrun's agent hosts the store. Otherwise rank 0 has to host it."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def store_opener(address: Address, seconds: float, *, serve: bool) -> Callable[[], Any]:
    """Imports torch, and returns a function that opens the TCPStore at `address`."""
    # At the default level, torch prints a stack trace each time it retries the connection.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    try:
        from torch.distributed import TCPStore
    except (ImportError, OSError) as error:
        raise ExchangeError(f"torch.distributed cannot be imported ({error})") from None
    timeout = datetime.timedelta(seconds=seconds)
    return lambda: TCPStore(*address, is_master=serve, timeout=timeout, wait_for_workers=False)
