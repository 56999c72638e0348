"""Using a store directly, without a hub above it."""

import sqlite3
from contextlib import AsyncExitStack, closing, contextmanager

from midstream.stores import store_factory
from midstream.stores.contract import NO_WRITER, Creation, Ending, Search, Segment, State, Write
from midstream.stores.limits import MIB, Limits

TOKEN = "writer"
LIMITS = {"retention": 600, "lease": 60}

COMPLETED = Ending(State.COMPLETED)
CANCELLED = Ending(State.CANCELLED, "stream_cancelled", "It was cancelled.")
FAILED = Ending(State.FAILED, "stream_failed", "It failed.")


class Connections(AsyncExitStack):
    """Opens connections to one store, and closes them all. Each has the `hints` that it got."""

    def __init__(self, url, **limits):
        super().__init__()
        self._new_store = store_factory(url, Limits(**LIMITS | limits))
        self.hints = {}

    async def open(self):
        store = self._new_store()
        self.push_async_callback(store.close)
        await store.open(self.hints.setdefault(store, []).append)
        return store


@contextmanager
def locked(path, timeout=20):
    """Holds a SQLite file's write lock, as another program might."""
    with closing(sqlite3.connect(path, timeout=timeout, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def blocks_writes(url):
    """Whether a process holds the lock of a SQLite store. Redis has none."""
    if url.startswith("sqlite:"):
        try:
            with locked(url.removeprefix("sqlite:///"), timeout=0.05):
                pass
        except sqlite3.OperationalError:
            return True
    return False


def segment(seq, count=1, size=20):
    return Segment(seq, seq + count, (b"%d;" % seq).ljust(size, b"."), 1_700_000_000.5 + seq)


def appending(stream_id, added, ending=None, token=TOKEN):
    return Write(stream_id, token, added.seq, added, ending)


def forcing(stream_id, ending, seq=0, token=TOKEN):
    return Write(stream_id, token, seq, None, ending, forced=True)


async def fill(store, stream_id, segments=(), ending=None, topic=""):
    """Creates a stream with these segments, each in a commit of its own."""
    await store.create(Creation(stream_id, TOKEN, topic=topic))
    seq = 0
    for added in segments:
        assert await store.write([appending(stream_id, added)]) == {}
        seq = added.end
    if ending:
        assert await store.write([Write(stream_id, TOKEN, seq, None, ending)]) == {}


async def reserve(store, stream_id, wait=60, **more):
    return await store.create(Creation(stream_id, NO_WRITER, wait=wait, **more))


async def ids_of(store, limit=100, **filters):
    return [stream_id for _, stream_id in await store.find(Search(limit, **filters))]


async def page_of(store, stream_id, seq=0, max_bytes=64 * MIB):
    (page,) = await store.read([(stream_id, seq)], max_bytes)
    return page


async def record_of(store, stream_id):
    page = await page_of(store, stream_id, max_bytes=0)
    return page and page.record


async def segments_of(store, stream_id, seq=0, max_bytes=64 * MIB):
    return list((await page_of(store, stream_id, seq, max_bytes)).segments)
