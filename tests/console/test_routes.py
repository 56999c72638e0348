"""The console's routes, without a browser."""

import json
import re

import pytest

from midstream.errors import StoreUnavailable
from midstream.hub import Hub
from midstream.hub.interface import COMPLETED, session_of
from midstream.server._health import PROBE_PREFIX
from midstream.server._replay import SAMPLE
from midstream.server.console import api_routes
from midstream.sse import Event, decode, encode
from tests.console.streams import STOP, chat, shown, status, updates
from tests.hub.support import items, write
from tests.support.waiting import eventually

ROUTES = [(min(route.methods), route.path[1:]) for route in api_routes(Hub())]


def error_of(response):
    return response.status_code, response.json()["error"]["type"]


async def events(client, stream_id, **query):
    response = await client.get("api/events", params={"id": stream_id, **query})
    return response.raise_for_status().json()["events"]


@pytest.mark.parametrize(("method", "path"), ROUTES)
@pytest.mark.parametrize("offer", ["", "Bearer wrong"])
async def test_data_and_actions_need_the_token(client, hub, method, path, offer):
    headers = {"Authorization": offer, "Accept": "text/html"}
    async with hub.writer("a"):
        response = await client.request(method, path, params={"id": "a"}, headers=headers)
        assert error_of(response) == (401, "unauthorized")
        assert [status.state for status in await hub.streams()] == ["running"]


async def test_a_browser_without_the_token_is_refused_with_the_page_that_asks_for_it(client):
    page = await client.get("")
    refused = await client.get("", headers={"Authorization": "", "Accept": "text/html,*/*"})
    assert (page.status_code, refused.status_code) == (200, 401)
    assert "Enter the token" in refused.text
    for response in page, refused:
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert set(re.findall(r"(?<= )[^ ;]+(?=;|$)", policy)) == {"'none'", "'self'", "'script'"}
        assert response.headers["Referrer-Policy"] == "no-referrer"
        assert response.headers["Cache-Control"] == "no-store"


async def test_only_the_pages_own_files_are_public(client):
    names = re.findall(r'(?:href|src)="(static/.+?)"', (await client.get("")).text)
    del client.headers["Authorization"]
    types = {(await client.get(name)).headers["Content-Type"].split(";")[0] for name in names}
    assert types == {"text/css", "text/javascript", "image/svg+xml"}
    for path in "static/", "static/..%2F_api.py", "static/absent.js":
        assert (await client.get(path)).status_code == 401


async def test_the_address_without_its_slash_redirects_relatively(client):
    response = await client.get("http://127.0.0.1/_midstream?token=a%26b")
    assert response.headers["Location"] == "./_midstream/?token=a%26b"


async def test_the_list_has_the_newest_streams_but_no_health_probe(client, hub):
    await write(hub, ["x", "y"], "old")
    await write(hub, [], PROBE_PREFIX + "1")
    async with hub.writer("new"):
        listing = (await client.get("api/streams")).json()
    rows = [(row["stream_id"], row["state"], row["events"]) for row in listing["streams"]]
    assert (rows, listing["next"]) == ([("new", "running", 0), ("old", "completed", 2)], None)


@pytest.mark.parametrize("query", ["state=lost", "before=x", "before=[1]", 'before=[1e99,"a"]'])
async def test_a_malformed_search_is_400(client, query):
    assert error_of(await client.get(f"api/streams?{query}")) == (400, "invalid_query")


async def test_a_search_pages_through_topics_and_ids_together(client, hub):
    wanted = []
    for n in range(40):
        wanted.append(await write(hub, [], f"job{n}"))
        wanted.append(await hub.topic("job").start(items()))
        await write(hub, [])
    listed, query = [], {"search": "job", "before": "null"}
    for _ in range(2):
        page = (await client.get("api/streams", params=query)).json()
        listed += [row["stream_id"] for row in page["streams"]]
        query["before"] = json.dumps(page["next"])
    assert (listed, page["next"]) == (wanted[::-1], None)


@pytest.mark.parametrize(
    ("method", "path"), [r for r in ROUTES if r[1][4:] not in ("streams", "flawed", "sample")]
)
@pytest.mark.parametrize("query", ["", "?id=absent", "?id=%00%ff"])
async def test_an_unknown_stream_is_404(client, method, path, query):
    assert error_of(await client.request(method, path + query)) == (404, "unknown_stream")


async def test_a_store_that_is_down_is_503_without_its_own_words(client, hub, monkeypatch):
    async def fail(search):
        raise StoreUnavailable("redis://password@host")

    monkeypatch.setattr((await hub._session()).store, "find", fail)
    response = await client.get("api/streams")
    assert error_of(response) == (503, "store_unavailable")
    assert "password" not in response.text


async def test_the_sample_is_a_stream_that_can_be_cancelled(client, hub):
    assert (await client.get("api/sample")).status_code == 405
    stream_id = (await client.post("api/sample")).json()["stream_id"]
    [first, *_] = await eventually(lambda: events(client, stream_id))
    assert first["data"] == next(decode([SAMPLE.read_bytes()])).data
    response = await client.post("api/cancel", params={"id": stream_id})
    assert response.json()["stream"]["state"] == "cancelled"
    last = (await updates(client, stream_id))[-1]
    assert last["ending"].items() > {("state", "cancelled"), ("words", "The stream was cancelled.")}


@pytest.mark.parametrize("stream_id", ["plain", "a/../b?c=1&d #é:漢"])
@pytest.mark.parametrize("singly", [False, True])
async def test_a_resume_from_any_event_gives_the_rest_and_is_noted(client, hub, stream_id, singly):
    await write(hub, [*map(chat, "abc"), STOP], stream_id, singly=singly)
    for after, rest in enumerate(["bc", "c", "", ""]):
        received = await updates(client, stream_id, after)
        assert "".join(text for _, text in shown(received)) == rest
        times = [time for update in received for time in update.get("times", [])]
        assert sum(count for _, count in times) == 3 - after
        assert received[-1]["facts"] == {"Model": "m1", "Dialect": "chat", "Stop reason": "stop"}
        assert (received[-1]["id"], received[-1]["ending"]["state"]) == (None, "completed")
    assert (await updates(client, stream_id))[-2]["id"] == f"{stream_id}:3"
    status = (await client.get("api/status", params={"id": stream_id})).json()["stream"]
    assert [resume["after"] for resume in status["resumes"]] == [0, 1, 2, 3]


@pytest.mark.parametrize("last_id", ["other:0", "a:9", "a", "a:-1"])
async def test_a_wrong_event_id_is_400(client, hub, last_id):
    await write(hub, ["x"], "a")
    response = await client.get("api/updates?id=a", headers={"Last-Event-ID": last_id})
    assert error_of(response) == (400, "invalid_event_id")


@pytest.mark.parametrize("hub", [{"max_stream_bytes": 2000}], indirect=True)
async def test_a_stream_that_lost_its_start_is_shown_from_what_is_kept(client, hub):
    await write(hub, [*(chat(f"{n} ") for n in range(50)), STOP], "a", singly=True)
    first = (await hub.status("a")).first
    received = await updates(client, "a")
    assert received[0]["start"] == first > 1
    assert shown(received) == [("", "".join(f"{n} " for n in range(first, 50)))]
    assert (await events(client, "a"))[0]["seq"] == first
    response = await client.get("api/updates?id=a", headers={"Last-Event-ID": "a:0"})
    assert error_of(response) == (410, "events_expired")


async def test_raw_events_come_a_page_at_a_time(client, hub):
    await write(hub, [Event(f"{n}\n\nmore", event="tick") for n in range(5000)], "a")
    page = await events(client, "a", start=2950, stop=10**30)
    assert [(e["seq"], e["event"], e["data"]) for e in page] == [
        (n, "tick", f"{n}\n\nmore") for n in range(2950, 3050)
    ]
    assert [event["seq"] for event in await events(client, "a", start=4999)] == [4999]
    assert await events(client, "a", start=7000) == await events(client, "a", stop=-1) == []
    assert error_of(await client.get("api/events?id=a&start=x")) == (400, "invalid_range")
    assert (await hub.status("a")).resumes == ()


@pytest.mark.parametrize("huge", [Event("é" * 10**6), Event("\n" * 10**5), Event("", "n" * 10**5)])
async def test_a_huge_raw_event_is_clipped(client, hub, huge):
    await write(hub, [huge, "next"], "a")
    clipped, following = await events(client, "a")
    assert len(clipped["data"] + (clipped["event"] or "")) <= 4096
    assert clipped["omitted"] > 90_000
    assert (following["data"], following["omitted"]) == ("next", 0)


async def test_the_recording_is_the_stream_as_its_readers_get_it(client, hub):
    await write(hub, ["x", "y"], "a")
    response = await client.get("api/recording?id=a")
    assert response.content == b"data: x\nid: a:0\n\ndata: y\nid: a:1\n\n: end\n"


async def test_a_tasks_later_turn_resumes_although_its_events_have_the_tasks_ids(client, hub):
    appender = await (await session_of(hub)).begin("a", {"direct": True})
    appender.number_from("task", 7)
    for text in "One", "Two":
        appender.add(encode(status("WORKING", text))[:-2])
    appender.end(COMPLETED)
    assert shown(await updates(client, "a", 0)) == [("Progress", "Two\n")]
