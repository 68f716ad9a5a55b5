"""Passes records between the ranks, as JSON through the torch.distributed store.

The store can outlive a check, because torchrun's agent keeps it across commands and restarts. So
rank 0 starts a session with a random name for each check, and that name prefixes all of its keys.
Another rank joins a session only if the world size matches its own, rank 0 has published no
decision in it yet, and no process has joined it with the same rank. If rank 0 then starts a newer
session, the rank switches to that one.

torchrun's restart count is not used, because it can differ between nodes.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from hwcfg._base.deadline import DeadlinePassed, run_with_deadline
from hwcfg._base.stored import from_json, to_json
from hwcfg._preflight.store import ExchangeError, Store

_T = TypeVar("_T")

# In the last round, the decision is the exit status.
LAST_ROUND = "result"
_CURRENT_SESSION = "hwcfg/session"
_POLL_SECONDS = 0.05
# All waiting ranks together poll at most this often, so that they do not overload the store.
_MAX_POLLS_PER_SECOND = 5000
_MAX_MESSAGES_PER_POLL = 256
# The extra time that rank 0 gets to publish the exit status, and the other ranks to read it.
_GRACE_SECONDS = 5.0
# When a rank dies, torchrun sends SIGTERM to the other ranks on its node and kills them 30 s later.
_SECONDS_AFTER_SIGTERM = 15.0


class Interrupted(Exception):
    """SIGTERM arrived during work that can be skipped."""


class Exchange:
    """Runs named rounds, in which every rank sends a message to rank 0 and receives its decision.

    Every wait has a timeout. SIGTERM shortens it, so that the surviving ranks can still report.

    Attributes:
        session: The prefix of this check's keys, or None until this rank has joined a session.
        is_stuck: A thread is blocked inside torch, so a normal interpreter exit would abort.
    """

    def __init__(self, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size, self.timeout = rank, world_size, timeout
        self.session: str | None = None
        self.is_stuck = False
        self._store: Store
        self._open_store: Callable[[], Store]
        self._sigterm_deadline = float("inf")
        self._interruptible = False
        self._last_session_seen: str | None = None
        self._has_decision = False
        self._responsive_ranks = set(range(1, world_size))

    def on_sigterm(self, *_: object) -> None:
        deadline = time.monotonic() + _SECONDS_AFTER_SIGTERM
        self._sigterm_deadline = min(self._sigterm_deadline, deadline)
        if self._interruptible:
            self._interruptible = False
            raise Interrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raises Interrupted in the block on SIGTERM, so that there is time left to report."""
        if self._sigterm_deadline < float("inf"):
            raise Interrupted
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def _grace_has_ended(self) -> bool:
        return time.monotonic() > self._sigterm_deadline + _GRACE_SECONDS

    def _call_store(self, work: Callable[[], _T]) -> _T:
        """Calls `work` with a timeout. The store's own do not cover a frozen or cut-off server."""

        def attempt() -> _T:
            try:
                return work()
            except (RuntimeError, OSError, ValueError) as error:
                first_sentence = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
                raise ExchangeError(f"the store failed: {first_sentence}") from None

        try:
            return run_with_deadline(attempt, self.timeout, give_up=self._grace_has_ended)
        except DeadlinePassed:
            self.is_stuck = True
            raise ExchangeError("the store gave no answer in time") from None
        except RuntimeError:
            raise ExchangeError(
                "this process is not allowed to start a thread (see ulimit -u)"
            ) from None

    def connect(self, open_store: Callable[[], Store]) -> None:
        self._open_store, self._store = open_store, self._call_store(open_store)
        if self.rank == 0:
            session = f"hwcfg/{self.world_size}/{os.urandom(8).hex()}"
            self._call_store(lambda: self._store.set(_CURRENT_SESSION, session))
            self.session = session

    # Rank 0 calls the following methods.

    def gather(
        self, name: str, message_type: type[_T], into: dict[int, _T], extra_seconds: float = 0
    ) -> None:
        """Receives the other ranks' messages of one round.

        A rank that sends nothing, or nothing readable, is not waited for in later rounds.

        Args:
            name: The round's name.
            message_type: The type of each message.
            into: Receives the messages by rank. Those that arrived stay in it if the store fails.
            extra_seconds: How long the other ranks may have been working since the previous round.
        """
        deadline = time.monotonic() + self.timeout + extra_seconds
        prefix, known_count, unread = f"{self.session}/{name}", 0, list[int]()

        # A sender increments the count, and then writes its message to the slot with that number.
        def poll(slots: list[int]) -> tuple[int, dict[int, Any]]:
            present = [slot for slot in slots if self._store.check([f"{prefix}/{slot}"])]
            messages = {slot: json.loads(self._store.get(f"{prefix}/{slot}")) for slot in present}
            for slot in present:
                self._store.delete_key(f"{prefix}/{slot}")
            return self._store.add(f"{prefix}/count", 0), messages

        pending = set(self._responsive_ranks)
        while pending:
            count, messages = self._call_store(partial(poll, unread[:_MAX_MESSAGES_PER_POLL]))
            for rank, message in messages.values():
                # A rank with another version of hwcfg may send a message that does not fit.
                with contextlib.suppress(ValueError):
                    into[rank] = from_json(message_type, message)
                    pending.discard(rank)
            unread = [slot for slot in unread if slot not in messages]
            unread += range(known_count + 1, count + 1)
            if not messages and count == known_count:
                if time.monotonic() > min(deadline, self._sigterm_deadline):
                    break
                time.sleep(_POLL_SECONDS)
            known_count = count
        self._responsive_ranks -= pending

    def decide(self, name: str, decision: object) -> None:
        """Publishes the decision of a round, and closes the session to ranks that join later."""

        def publish() -> None:
            self._store.set(f"{self.session}/closed", "")
            self._store.set(f"{self.session}/{name}/decision", json.dumps(to_json(decision)))

        self._call_store(publish)

    def announce(self, status: int) -> None:
        """Publishes the exit status, and waits briefly for the other ranks to read it.

        The wait is needed because the store may be hosted by this process, and end with it.
        """
        if self.session is None or self.is_stuck:
            return
        deadline = time.monotonic() + _GRACE_SECONDS + self._poll_interval()
        with contextlib.suppress(ExchangeError):
            self.decide(LAST_ROUND, status)
            while time.monotonic() < deadline:
                readers = self._call_store(lambda: self._store.add(f"{self.session}/heard", 0))
                if readers >= len(self._responsive_ranks):
                    return
                time.sleep(_POLL_SECONDS)

    # The other ranks call the following methods.

    def _poll_interval(self) -> float:
        return max(_POLL_SECONDS, self.world_size / _MAX_POLLS_PER_SECOND)

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _join_new_session(self) -> str | None:
        """Joins rank 0's current session and returns its name, if it is new and can be joined."""
        session = None if self._has_decision else self._read(_CURRENT_SESSION)
        if session is None or session == self._last_session_seen:
            return None
        self._last_session_seen = session
        has_same_world_size = session.startswith(f"hwcfg/{self.world_size}/")
        if not has_same_world_size or self._store.check([f"{session}/closed"]):
            return None
        return session if self._store.add(f"{session}/joined/{self.rank}", 1) == 1 else None

    def ask(
        self, name: str, message: object, decision_type: type[_T], extra_seconds: float = 0
    ) -> _T | None:
        """Sends a round's message and returns the decision, or None if the check has ended."""
        # Rank 0 may have started one timeout later, and then waits one more for the other ranks.
        deadline = time.monotonic() + 2 * self.timeout + extra_seconds + _GRACE_SECONDS
        text, sent = json.dumps([self.rank, to_json(message)]), False

        def poll() -> str | None:
            nonlocal sent
            if self.session and sent:
                if decision := self._read(f"{self.session}/{name}/decision"):
                    return decision
                if name != LAST_ROUND and self._read(f"{self.session}/{LAST_ROUND}/decision"):
                    return "null"
            if session := self._join_new_session():
                self.session, sent = session, False
            if self.session and not sent:
                slot = self._store.add(f"{self.session}/{name}/count", 1)
                self._store.set(f"{self.session}/{name}/{slot}", text)
                sent = True
            return None

        while time.monotonic() < deadline and not self._grace_has_ended():
            try:
                decision = self._call_store(poll)
            except ExchangeError:
                if self.session or self.is_stuck:
                    raise
                # That store belonged to an earlier check, and ended with that check's rank 0.
                decision, self._store = None, self._call_store(self._open_store)
            if decision:
                self._has_decision = True
                if name == LAST_ROUND:
                    with contextlib.suppress(ExchangeError):
                        self._call_store(lambda: self._store.add(f"{self.session}/heard", 1))
                return _read_decision(decision_type, decision)
            time.sleep(self._poll_interval())
        raise ExchangeError("rank 0 gave no answer in time")


def _read_decision(decision_type: type[_T], text: str) -> _T | None:
    try:
        data = json.loads(text)
        return None if data is None else from_json(decision_type, data)
    except ValueError:
        raise ExchangeError("rank 0 seems to run another version of hwcfg") from None
