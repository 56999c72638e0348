"""Names for streams: idempotency keys, topics and tasks.

A store forgets a key when its time runs out. A key must outlast its stream, so it is bound for
somewhat more than `retention`, and the stream's writer renews it while the stream runs.

A key may also hold a mark in place of a stream's id. `UNUSED` is the promise to a client that its
request never arrived and now never will, which lets it send the request again.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from midstream.errors import StoreUnavailable
from midstream.stores.contract import Binding, Keys
from midstream.stores.limits import Limits

UNUSED = "unused"
WITHDRAWN = "withdrawn"  # its client cancelled the request before it arrived

_RENEWED_AT_ONCE = 500


def key_name(purpose: str, *parts: object) -> str:
    """A name for `parts` that shows nothing of them."""
    return f"{purpose}:{hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]}"


class KeyKeeper:
    """Binds keys, and renews those that this loop holds."""

    def __init__(self, store: Keys, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._spare = max(limits.lease, limits.retention / 4)
        self._held: dict[tuple[str, str], tuple[float, float]] = {}  # their life, and when renewed
        self.life = limits.retention + self._spare

    async def bound(self, *names: str) -> list[str | None]:
        return await self._store.bound(names)

    async def bind(
        self, name: str, expected: str | None, value: str | None, seconds: float | None = None
    ) -> str | None:
        """Bind `name` if it is bound to `expected`, and return what it is bound to after."""
        (result,) = await self.bind_all([Binding(name, expected, value, seconds or self.life)])
        return result

    async def bind_all(self, bindings: Sequence[Binding]) -> list[str | None]:
        return await self._store.bind(bindings)

    async def bar(self, name: str, sent_at: float | None) -> str | None:
        """Mark an unbound key as `UNUSED`, unless its mark could be missing. Returns its value.

        `sent_at` is when its request was sent, on the monotonic clock.
        """
        if not await self._vouches_for(sent_at):
            return None
        value = await self.bind(name, None, UNUSED)
        if value == UNUSED and not await self._vouches_for(sent_at):  # it lost data just now
            return await self.bind(name, UNUSED, None)
        return value

    async def _vouches_for(self, sent_at: float | None) -> bool:
        if sent_at is None:
            return False
        vouched = min(await self._store.intact_for(), self._limits.retention)
        return monotonic() - sent_at < vouched

    def hold(self, name: str, value: str, seconds: float | None = None) -> None:
        """Keep renewing a binding that was just made for `seconds`, until `let_go`."""
        self._held[name, value] = seconds or self.life, monotonic()

    def let_go(self, name: str, value: str) -> None:
        self._held.pop((name, value), None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._limits.lease / 4)
            now = monotonic()
            due = [
                Binding(name, value, value, life)
                for (name, value), (life, renewed_at) in self._held.items()
                if now - renewed_at > min(life, self._spare) / 8
            ]
            # A name may be held twice while it passes from one stream to the next.
            due = list({binding.name: binding for binding in due}.values())
            for start in range(0, len(due), _RENEWED_AT_ONCE):
                with suppress(StoreUnavailable):
                    await self._renew(due[start : start + _RENEWED_AT_ONCE], now)

    async def _renew(self, bindings: Sequence[Binding], now: float) -> None:
        await self._store.bind(bindings)
        for binding in bindings:
            if (held := (binding.name, binding.value or "")) in self._held:
                self._held[held] = binding.seconds, now
