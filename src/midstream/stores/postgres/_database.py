"""How a connection finds the server that a URL names, and finds the store there or creates it."""

import asyncio
import os
import re
import zlib
from importlib.resources import files

import asyncpg

from midstream.errors import InvalidStore
from midstream.stores.postgres._url import FILE_OPTIONS, dsns_of, options_of

FORMAT = 1
OLDEST_SERVER = 13

# The timeout keeps a process that is frozen in a transaction from holding its locks.
BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 3000"

_HEAD_START = 0.5  # seconds for which a host is tried alone
_PASSED_OVER = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)

# No row without the schema, and else the names of its tables and the like.
_CONTENTS = """
    SELECT ARRAY(SELECT relname::text FROM pg_catalog.pg_class WHERE relnamespace = n.oid)
    FROM pg_catalog.pg_namespace n WHERE nspname = $1
"""


class Database:
    """A checked URL."""

    def __init__(self, url: str) -> None:
        options = options_of(url)
        self._name = options.pop("schema", "midstream")
        # PostgreSQL cuts longer names short, and gives the others a meaning of their own.
        if not 0 < len(self._name.encode()) < 64 or re.search(r"\0|^pg_|^\$user\Z", self._name):
            raise InvalidStore(
                "a schema's name has 1 to 63 bytes and no NUL, does not begin with pg_, "
                "and is not $user"
            )
        self.schema = '"{}"'.format(self._name.replace('"', '""'))
        self.channel = f"midstream_{zlib.crc32(self._name.encode()):08x}"
        options.setdefault("application_name", "midstream")
        options["target_session_attrs"] = "read-write"  # a standby would show stale streams
        self._dsns = dsns_of(options)
        self._files = {name: options[name] for name in FILE_OPTIONS if options.get(name)}
        self._found_before = False

    async def connect(self) -> asyncpg.Connection:
        """A connection to a server that takes writes and has the store."""
        try:
            connection = await _first_to_connect(self._dsns)
        except FileNotFoundError:  # which names no file, and may also be about a unix socket
            if missing := self._missing_file():
                raise InvalidStore(f"the PostgreSQL URL's {missing} names no file") from None
            raise
        except OSError:  # also a certificate that is refused, though that is a ValueError too
            raise
        except (ValueError, OverflowError) as error:
            known = isinstance(error, asyncpg.ClientConfigurationError)
            reason = str(error) if known else "its host or port is not valid"
            raise InvalidStore(f"the PostgreSQL URL has a wrong option: {reason}") from None
        try:
            if connection.get_server_version().major < OLDEST_SERVER:
                raise InvalidStore(f"the store needs PostgreSQL {OLDEST_SERVER} or later")
            if not await connection.fetchval(_CONTENTS, self._name):
                await self._create(connection)
            await self._check_format(connection)
        except BaseException:
            connection.terminate()
            raise
        self._found_before = True
        return connection

    def _missing_file(self) -> str | None:
        return next((name for name, path in self._files.items() if not os.path.exists(path)), None)

    async def _create(self, connection: asyncpg.Connection) -> None:
        # Of the processes that start at once, one creates the store while the others wait.
        await connection.execute(
            f"{BEGIN}; SELECT pg_advisory_xact_lock(hashtext('{self.channel}'))"
        )
        contents = await connection.fetchval(_CONTENTS, self._name)
        if contents is None:  # IF NOT EXISTS would need the right to create schemas in any case
            await connection.execute(f"CREATE SCHEMA {self.schema}")
        if not contents:
            # A store that vanished has lost its keys. One that is new has not.
            since = "clock()" if self._found_before else "0"
            await connection.execute(
                f"SET LOCAL search_path = {self.schema}, pg_temp;"
                f"{_script('tables.sql')}{_script('functions.sql')}"
                f"INSERT INTO midstream VALUES ({FORMAT});"
                f"INSERT INTO intact VALUES ('intact'::regclass, {since})"
            )
        await connection.execute("COMMIT")

    async def _check_format(self, connection: asyncpg.Connection) -> None:
        try:
            found = await connection.fetchval(f"SELECT m.format FROM {self.schema}.midstream m")
        except (asyncpg.UndefinedTableError, asyncpg.UndefinedColumnError):
            found = None
        if isinstance(found, int) and found > FORMAT:
            raise InvalidStore(
                f"the schema {self._name!r} has format {found}, which is newer than this "
                f"release's {FORMAT}"
            )
        if found != FORMAT:
            raise InvalidStore(f"the schema {self._name!r} holds another program's tables")


async def _first_to_connect(dsns: list[str]) -> asyncpg.Connection:
    """Try the hosts in turn. The driver would wait for a silent one, and never reach the next."""
    untried, attempts = list(dsns), set[asyncio.Task[asyncpg.Connection]]()
    try:
        while True:
            if untried:
                connecting = asyncpg.connect(untried.pop(0), statement_cache_size=0)
                attempts.add(asyncio.create_task(connecting))
            done, _ = await asyncio.wait(
                attempts, timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED
            )
            for attempt in done:
                attempts.remove(attempt)
                if not (isinstance(attempt.exception(), _PASSED_OVER) and (untried or attempts)):
                    return attempt.result()
    finally:
        for attempt in attempts:
            attempt.cancel()
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            if not isinstance(outcome, BaseException):
                outcome.terminate()


def _script(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
