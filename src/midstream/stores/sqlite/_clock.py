"""The store's clock, on which leases, retention and keys run out.

Setting the machine's clock must not move it, and all processes must agree on it. So the file holds
one reading of it, beside the wall clock and the uptime of that moment, and the time now is that
reading plus the uptime since. Uptimes can be compared only within one boot of one machine. Across
boots, and where the system does not name its boot, the wall clock says how long it has been, but
never less than no time. Commits keep the reading fresh, which bounds the error of that.

When a stream was created and ended is shown to people, so those times follow the wall clock.
"""

import sqlite3
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

SECOND = 1_000_000  # the file's times are microseconds

_LONGEST = 1 << 61  # a span of time, so that sums of them fit an integer column
# Streams stay in the order of their creation when the wall clock is set back by up to this much.
_LONGEST_STEP = 24 * 3600 * SECOND


def span(seconds: float) -> int:
    return int(min(seconds * SECOND, _LONGEST))


def start(db: sqlite3.Connection) -> None:
    wall = _wall()
    sql = "INSERT INTO clock VALUES (?, ?, ?, ?, ?, ?)"
    db.execute(sql, (wall, wall, _uptime(), _boot(), wall, wall))


class StoreTime:
    """The time at which a transaction began."""

    def __init__(self, db: sqlite3.Connection) -> None:
        if not (rows := db.execute("SELECT * FROM clock").fetchall()):
            raise sqlite3.DatabaseError("its clock is missing")
        then, wall, uptime, boot, self._last_created, self.started_at = rows[0]
        self.wall, self._uptime = _wall(), _uptime()
        if boot and boot == _boot() and uptime <= self._uptime:
            elapsed = self._uptime - uptime
        else:
            elapsed = max(0, self.wall - wall)
        self.now: int = then + elapsed
        self.wall_was_set: bool = abs(self.wall - wall - elapsed) > SECOND
        self._outdated = self.wall_was_set or elapsed > SECOND

    def has_reached(self, moment: float) -> bool:
        """Whether it is that late by now, as the transaction goes on."""
        return self.now + _uptime() - self._uptime >= moment

    def next_creation(self) -> int:
        """A `created_at` that no earlier stream had."""
        behind = 0 <= self._last_created - self.wall < _LONGEST_STEP
        self._last_created = self._last_created + 1 if behind else self.wall
        self._outdated = True
        return int(self._last_created)

    def save(self, db: sqlite3.Connection) -> None:
        if self._outdated:
            sql = "UPDATE clock SET now = ?, wall = ?, uptime = ?, boot = ?, last_created = ?"
            db.execute(sql, (self.now, self.wall, self._uptime, _boot(), self._last_created))


def _wall() -> int:
    return time.time_ns() // 1000


def _uptime() -> int:
    return time.monotonic_ns() // 1000


@cache
def _boot() -> str:
    """What Linux calls this boot, and by how much a container's uptime differs from its host's."""
    boot = ""
    with suppress(OSError):
        boot += Path("/proc/sys/kernel/random/boot_id").read_text()
        boot += Path("/proc/self/timens_offsets").read_text()
    return " ".join(boot.split())
