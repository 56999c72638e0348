"""What the released version left in Redis opens whole."""

import base64
import json

import pytest

from midstream import EventsExpired, StreamFailed
from midstream.hub import Hub
from midstream.stores.contract import State
from tests.stores.connections import Connections, ids_of
from tests.stores.readers import Reading
from tests.stores.released.write_redis import DUMP, describe

RELEASED = json.loads(DUMP.read_text())


@pytest.fixture
def url(server):
    for key, dumped in RELEASED["keys"].items():
        server.command("RESTORE", key, 600_000, base64.b64decode(dumped))
    seconds, _ = server.command("TIME")
    server.command("HSET", "midstream:{running}:state", "lease", (int(seconds) + 600) * 10**6)
    return server.url


async def test_every_stream_is_listed_and_has_its_events(url):
    async with Hub(url) as hub:
        assert [await describe(hub, each) for each in await hub.streams()] == RELEASED["streams"]


async def test_every_stream_ends_as_it_did(url, server):
    server.command("HSET", "midstream:{running}:state", "lease", 0)
    async with Hub(url) as hub:
        for stream_id in "completed", "empty", "{odd} %é":
            assert await Reading(hub, stream_id) is None
        for stream_id, count in ("failed", 4), ("cancelled", 2), ("running", 4):
            reading = Reading(hub, stream_id)
            assert isinstance(await reading, StreamFailed)
            assert len(reading.events) == count
        assert isinstance(await Reading(hub, "trimmed"), EventsExpired)
        assert await Reading(hub, "trimmed", after=27) is None


async def test_streams_are_found_by_state_and_id(url):
    async with Connections(url) as connections:
        store = await connections.open()
        for state in State:
            expected = [each["stream_id"] for each in RELEASED["streams"] if each["state"] == state]
            assert await ids_of(store, state=state) == expected
        assert await ids_of(store, id_prefix="c") == ["cancelled", "completed"]
