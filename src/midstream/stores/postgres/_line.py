"""One connection, on which calls take turns.

A call runs in a task of its own, so a caller that is cancelled costs no connection. After any
failure the connection is dropped, and the next call makes a new one. A call's time starts with its
turn, so a long queue is no failure. But when one runs out of time, those behind it fail with it.

Statements have no names, since a pooler may give each transaction another server connection. Their
types are asked for once. From then on a call sends its text and arguments in one round trip.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from midstream.errors import InvalidStore, StoreFull, StoreUnavailable
from midstream.stores.limits import MIB
from midstream.stores.postgres._database import BEGIN, Database

PATIENCE = 3.0  # seconds; more than the functions wait for a lock
_SLOWEST_TRANSFER = 4 * MIB  # bytes a second; a call with large values gets more time
_ANNOUNCEMENT = "MS001"  # the code of the server's notice that it will send a large value
_MOST_GATHERED = 200

_FAILURES = (
    OSError,
    InvalidStore,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
_REFUSALS = (
    InvalidStore,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InsufficientPrivilegeError,
)

Row = asyncpg.Record
Item = tuple[Any, ...]


class Misconfigured(StoreUnavailable):
    """A failure that will last until somebody changes the URL or the database."""


class Line:
    """Calls the store's functions. `on_connect` is awaited with each new connection."""

    def __init__(
        self,
        database: Database,
        on_connect: Callable[[asyncpg.Connection], Awaitable[None]] | None = None,
    ) -> None:
        self._database = database
        self._on_connect = on_connect
        self._connection: asyncpg.Connection | None = None
        self._statements: dict[str, PreparedStatement] = {}
        self._needs_begin = False
        self._turn = asyncio.Lock()
        self._deadline: asyncio.Timeout | None = None
        self._timeouts = 0
        self._tasks: set[asyncio.Task[list[Row]]] = set()
        self._gathering: dict[str, tuple[list[Item], asyncio.Task[list[Row]]]] = {}
        self._closed = False

    async def call(self, function: str, *arguments: object, size: int = 0) -> list[Row]:
        """The rows of a function that is sent about `size` bytes."""
        task = self._start(self._run(function, lambda: arguments, size))
        await asyncio.wait([task])
        return task.result()

    async def call_together(self, function: str, items: list[Item], *shared: object) -> list[Row]:
        """One row for each item, from a call that takes in all who come before its turn.

        The function gets the items as one array for each of their fields, sorted by the first.
        """
        if not items:
            return []
        gathered, task = self._gathering.get(function, ([], None))
        if task is None or task.done() or task.cancelling() or len(gathered) >= _MOST_GATHERED:
            gathered = []
            task = self._start(self._run_gathered(function, gathered, shared))
            self._gathering[function] = gathered, task
        start = len(gathered)
        gathered += items
        await asyncio.wait([task])
        return task.result()[start : start + len(items)]

    async def close(self) -> None:
        self._closed = True
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(0)
        self._disconnect()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await asyncio.sleep(0)  # the loop closes a socket on its next turn

    def _start(self, call: Coroutine[None, None, list[Row]]) -> asyncio.Task[list[Row]]:
        task = asyncio.create_task(call)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[list[Row]]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have left

    async def _run_gathered(
        self, function: str, items: list[Item], shared: Sequence[object]
    ) -> list[Row]:
        order: list[int] = []

        def arguments() -> Sequence[object]:
            if function in self._gathering and self._gathering[function][0] is items:
                del self._gathering[function]
            order.extend(sorted(range(len(items)), key=lambda place: items[place][0]))
            return *zip(*(items[place] for place in order), strict=True), *shared

        await asyncio.sleep(0)  # a task may start eagerly, before the first item is added
        rows = await self._run(function, arguments, 0)
        return [row for _, row in sorted(zip(order, rows, strict=True))]

    async def _run(
        self, function: str, arguments: Callable[[], Sequence[object]], size: int
    ) -> list[Row]:
        timeouts = self._timeouts
        async with self._turn:
            if self._closed:
                raise StoreUnavailable("the store is closed")
            if self._timeouts != timeouts:
                raise _translate(TimeoutError())
            try:
                async with asyncio.timeout(PATIENCE + size / _SLOWEST_TRANSFER) as self._deadline:
                    return await self._fetch(function, arguments())
            except BaseException as error:
                self._disconnect()
                if not isinstance(error, _FAILURES):
                    raise
                self._timeouts += isinstance(error, TimeoutError | asyncpg.LockNotAvailableError)
                failure = _translate(error)
            finally:
                self._deadline = None
        raise failure  # without the driver's error as its context, which may quote arguments

    async def _fetch(self, function: str, arguments: Sequence[object]) -> list[Row]:
        connection = self._connection
        if connection is None or connection.is_closed():
            connection = await self._connect()
        if function not in self._statements:
            parameters = ", ".join(f"${number + 1}" for number in range(len(arguments)))
            query = f"SELECT * FROM {self._database.schema}.{function}({parameters})"
            # The driver changes a setting and changes it back, which must reach the same backend.
            await connection.execute(BEGIN)
            self._statements[function] = await connection.prepare(query, name="")
            await connection.execute("COMMIT")
        statement = self._statements[function]
        if self._needs_begin:
            await connection.execute(BEGIN)
        rows: list[Row] = await statement.fetch(*arguments)
        if self._needs_begin:
            await connection.execute("COMMIT")
        return rows

    async def _connect(self) -> asyncpg.Connection:
        self._disconnect()
        connection = self._connection = await self._database.connect()
        connection.add_log_listener(self._on_notice)
        # Under a stricter default, a call that waited for a row would fail instead of seeing it.
        isolation = await connection.fetchval("SHOW default_transaction_isolation")
        self._needs_begin = isolation != "read committed"
        if self._on_connect is not None:
            await self._on_connect(connection)
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
        self._connection = None
        self._statements.clear()

    def _on_notice(self, _: object, notice: asyncpg.PostgresLogMessage) -> None:
        deadline = self._deadline
        if notice.sqlstate == _ANNOUNCEMENT and deadline is not None and not deadline.expired():
            deadline.reschedule((deadline.when() or 0) + int(notice.message) / _SLOWEST_TRANSFER)


def _translate(error: Exception) -> StoreUnavailable:
    if isinstance(error, TimeoutError):
        return StoreUnavailable(f"PostgreSQL did not answer within {PATIENCE:g} s")
    if isinstance(error, InvalidStore):
        return Misconfigured(str(error))
    if isinstance(error, asyncpg.DataError):  # its message quotes the value
        reason = type(error).__name__
    elif isinstance(error, asyncpg.PostgresError):  # and so may the detail of any other
        reason = error.args[0]
    else:
        reason = str(error) or type(error).__name__
    if isinstance(error, _REFUSALS):
        return Misconfigured(f"PostgreSQL refused: {reason}")
    if isinstance(error, asyncpg.DiskFullError):
        return StoreFull(f"PostgreSQL's disk is full: {reason}")
    return StoreUnavailable(f"PostgreSQL is unavailable: {reason}")
