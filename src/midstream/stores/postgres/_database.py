"""What a PostgreSQL URL names, and how a connection finds the store there or creates it."""

import re
import zlib
from importlib.resources import files
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import asyncpg

from midstream.errors import InvalidStore

FORMAT = 1
OLDEST_SERVER = 13

# The timeout keeps a process that is frozen in a transaction from holding its locks.
BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 3000"

_OPTIONS = (
    *("schema", "application_name", "host", "port", "dbname", "user", "password", "passfile"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl", "sslnegotiation"),
    *("service", "target_session_attrs"),
)
_HOST = r"(\[[^\]]+\]|[^@:,\[\]]*)(:[0-9]{1,5})?"
_AUTHORITY = re.compile(rf"([^@]*@)?{_HOST}(,{_HOST})*")

# No row without the schema, and else the names of its tables and the like.
_CONTENTS = """
    SELECT ARRAY(SELECT relname::text FROM pg_catalog.pg_class WHERE relnamespace = n.oid)
    FROM pg_catalog.pg_namespace n WHERE nspname = $1
"""


class Database:
    """A checked URL."""

    def __init__(self, url: str) -> None:
        address, options = _parse(url)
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
        self._dsn = f"{address}?{urlencode(options, quote_via=quote)}"
        self._found_before = False

    async def connect(self) -> asyncpg.Connection:
        """A connection to a server that takes writes and has the store."""
        try:
            connection = await asyncpg.connect(self._dsn, statement_cache_size=0)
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


def _parse(url: str) -> tuple[str, dict[str, str]]:
    """The URL up to its options, and those."""
    # No message quotes the URL: a password with a "/" or "?" in it spills into the other parts.
    malformed = InvalidStore(
        "a PostgreSQL URL has the form postgresql://[user[:password]@][host][:port][/database]"
        "[?option=value], with special characters percent-encoded"
    )
    try:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, keep_blank_values=True, errors="strict"))
    except ValueError:
        raise malformed from None
    if "#" in url or "@" in parts.path or not _AUTHORITY.fullmatch(parts.netloc):
        raise malformed
    if options.keys() - _OPTIONS:
        raise InvalidStore(f"the options of a PostgreSQL URL are {', '.join(_OPTIONS)}")
    return f"postgresql://{parts.netloc}{parts.path}", options


def _script(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
