"""`midstream console` beside an app's store."""

import sqlite3
from contextlib import closing

import httpx2

from midstream.hub import Hub
from midstream.hub.interface import limits_of
from midstream.server._service import make_hub
from midstream.server.settings import ServerSettings
from tests.console.streams import write
from tests.hub.support import Endless
from tests.support.serve import Serve
from tests.support.waiting import eventually

DAY = 86_400


async def test_looking_keeps_no_stream_alive_and_cancelling_shortens_no_retention(tmp_path):
    store = f"sqlite:///{tmp_path}/app.db"
    with Serve("--store", store, command="console") as console:
        async with (
            Hub(store, retention=7 * DAY) as app,
            httpx2.AsyncClient(base_url=f"{console.url}/_midstream/api/") as client,
        ):
            client.headers["Authorization"] = f"Bearer {console.token}"
            unread = await app.topic("chat").start(Endless("x"), abandon_after=0.3)

            async def is_abandoned():
                for route in "streams?", "flawed?", "status?", "events?", "updates?once&":
                    (await client.get(f"{route}id={unread}")).raise_for_status()
                return (await app.status(unread)).state == "cancelled"

            await eventually(is_abandoned)
            await write(app, ["x"], "ended")
            await app.start(Endless(), stream_id="cancelled")
            (await client.post("cancel?id=cancelled")).raise_for_status()
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        expiries = dict(db.execute("SELECT id, expires_at FROM streams"))
    assert expiries["cancelled"] >= expiries["ended"]


def test_it_has_no_size_to_evict_for():
    hub = make_hub(ServerSettings(store="memory://", host="127.0.0.1", port=0, token="secret"))
    assert limits_of(hub).max_store_bytes >= 2**60


async def test_a_stream_keeps_its_writers_retention_whoever_ends_it(shared_store_url):
    async with Hub(shared_store_url, retention=0.3) as brief, Hub(shared_store_url) as lasting:
        await lasting.start(Endless(), stream_id="kept")
        await brief.start(Endless(), stream_id="dropped")
        await brief.cancel("kept")
        await lasting.cancel("dropped")

        async def is_one_left():
            return len(await lasting.streams()) == 1

        await eventually(is_one_left)
        assert (await lasting.status("kept")).state == "cancelled"
