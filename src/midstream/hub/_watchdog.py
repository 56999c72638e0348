"""The clock of one HTTP reader: when it needs a heartbeat, and when it has stalled."""

import asyncio
from collections.abc import Callable
from time import monotonic

from midstream.stores.limits import Limits


class Watchdog:
    """One timer per reader, set again only when it fires, so that an event costs no timer.

    The reader sets `sending` while it hands bytes over, and `sent_at` as it begins to.
    """

    __slots__ = ("_limits", "_on_silence", "_on_stall", "_timer", "sending", "sent_at", "stalled")

    def __init__(
        self, limits: Limits, on_silence: Callable[[], None], on_stall: Callable[[], None]
    ) -> None:
        self.sending = False
        self.sent_at = monotonic()
        self.stalled = False
        self._limits = limits
        self._on_silence = on_silence
        self._on_stall = on_stall
        self._check()

    @property
    def heartbeat_is_due(self) -> bool:
        return monotonic() - self.sent_at >= self._limits.heartbeat

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        heartbeat, stall_timeout = self._limits.heartbeat, self._limits.stall_timeout
        elapsed = monotonic() - self.sent_at
        if self.sending and elapsed >= stall_timeout:
            self.stalled = True
            self._on_stall()
            return
        if not self.sending and elapsed >= heartbeat:
            self._on_silence()
            elapsed = 0
        delay = min(limit - elapsed % limit for limit in (heartbeat, stall_timeout))
        self._timer = asyncio.get_running_loop().call_later(delay, self._check)
