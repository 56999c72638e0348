"""What becomes of the bytes that an app sends."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import FileResponse

from midstream import InvalidUtf8
from midstream.asgi import Resumable
from midstream.hub import Hub
from midstream.sse import decode
from tests.asgi.support import FINISH, SSE, App, Call
from tests.hub.support import collect


async def served(hub, *script, **options):
    call = await Call(Resumable(App(*script), hub, **options))
    return call.body.replace(call.stream_id.encode(), b"S")


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"event: e\ndata: a\n\n", b"event: e\ndata: a\nid: S:0\n\n"),
        (b"\xef\xbb\xbfdata: a\r\ndata: b\r\n\r\n", b"data: a\ndata: b\nid: S:0\n\n"),
        (b"data: no blank line", b"data: no blank line\nid: S:0\n\n"),
        (b"retry: 5\ndata: a\n\n", b"retry: 5\ndata: a\nid: S:0\n\n"),
        (
            b"retry: 5\n\ndata: a\n\ndata: b\n\n",
            b"retry: 5\ndata: a\nid: S:0\n\ndata: b\nid: S:1\n\n",
        ),
        (b": ping\n\n\n\nevent: lone\n\n: end\nfoo: bar\ndata: a\n\n", b"data: a\nid: S:0\n\n"),
        (b"data: a\n\nid: late\ndata: b\n\n", b"data: a\nid: S:0\n\ndata: b\nid: S:1\n\n"),
        (b"", b""),
    ],
)
async def test_only_events_are_served(hub, sent, expected):
    assert await served(hub, sent, FINISH) == expected + b": end\n"


LINES = [
    b"data: a",
    b"data:",
    b"data",
    b"event: e",
    b"id: 7",
    b"retry: 1",
    b": c",
    b"datum: x",
    b"",
]


@given(
    st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from([b"\n", b"\r\n", b"\r"]))),
    st.integers(1, 40),
)
def test_a_client_gets_the_events_that_it_would_get_from_the_app(lines, size):
    sent = b"data: first\n\n" + b"".join(line + ending for line, ending in lines)
    chunks = [sent[start : start + size] for start in range(0, len(sent), size)]

    async def serve():
        return await served(Hub(), *chunks, FINISH, replace_ids=True)

    body = asyncio.run(serve())

    expected = [(e.data, e.event, f"S:{seq}") for seq, e in enumerate(decode([sent]))]
    assert [(e.data, e.event, e.id) for e in decode([body])] == expected
    assert body.count(b"\n\n") == len(expected)


async def test_an_error_line_fails_the_stream_with_its_message(hub):
    call = await Call(
        Resumable(App(b'data: a\n\nerror: {"message":"no\\nslot"}\n\ndata: b\n\n'), hub)
    )

    assert [event.event for event in call.events] == [None, "error"]
    assert json.loads(call.data[1]) == {"error": {"type": "upstream_error", "message": "no\nslot"}}


@pytest.mark.parametrize("large", [b"data: " + b"x" * 2000, b"data: " + b"x" * 980 + b"\n\n"])
async def test_an_oversized_event_fails_the_stream_after_the_ones_before(large):
    async with Hub(max_event_bytes=1000) as hub:
        call = await Call(Resumable(App(b"data: a\n\n" + large), hub))

    assert call.data[0] == "a"
    assert "larger than" in call.data[1]


async def test_bytes_that_are_not_utf8_are_served_as_they_are(hub):
    call = await Call(Resumable(App(b"data: a\n\ndata: \xff\n\n", FINISH), hub))

    seen, error = await collect(hub.events(call.stream_id))
    assert b"data: \xff\nid: " in call.body
    assert (seen, type(error)) == (["a"], InvalidUtf8)


async def test_headers_that_describe_the_apps_bytes_are_dropped(hub):
    headers = [
        (b"Content-Type", b"Text/Event-Stream ; charset=utf-8"),
        (b"Content-Length", b"9"),
        (b"Cache-Control", b"max-age=60"),
    ]

    call = await Call(Resumable(App(b"data: a\n\n", FINISH, headers=iter(headers)), hub))

    names = [name for name, _ in call.messages[0]["headers"]]
    assert b"content-length" not in names
    assert (names.count(b"cache-control"), call.headers["cache-control"]) == (1, "no-store")


async def test_an_app_with_its_own_ids_is_left_alone_with_one_warning(hub, caplog):
    sent = [b": hello\r\n\r\nid: ", b"1\r\ndata: a\r\n\r\n", b"id: 2\ndata: b\n\n"]
    app = Resumable(App(*sent, FINISH, *sent, FINISH), hub)

    for _ in range(2):
        call = await Call(app)
        assert (call.messages[0]["headers"], call.body) == (SSE, b"".join(sent))
        assert call.finished

    assert caplog.text.count("replace_ids") == 1
    assert await hub.streams() == []


async def test_an_only_event_without_its_blank_line_shows_own_ids_too(hub):
    call = await Call(Resumable(App(b"id: 1\ndata: a\n", FINISH), hub))

    assert (call.body, call.finished) == (b"id: 1\ndata: a\n", True)
    assert await hub.streams() == []


async def test_own_ids_that_come_after_the_headers_are_kept_too(hub):
    route = App()
    call = await Call(Resumable(route, hub)).started()

    route.say(b"id: 1\ndata: a\n\n", FINISH)

    assert (await call).body == b"id: 1\ndata: a\n\n: end\n"


async def test_an_app_with_its_own_ids_hears_at_once_that_its_client_left(hub):
    route = App(b"id: 1\ndata: a\n\n")
    call = await Call(Resumable(route, hub)).received(1)
    assert not route.told_to_stop.is_set()

    await call.leave()

    assert route.told_to_stop.is_set()


async def test_own_ids_can_be_replaced(hub):
    body = await served(hub, b"id: 9\ndata: a\n\n", FINISH, replace_ids=True)

    assert body == b"data: a\nid: S:0\n\n: end\n"


@pytest.mark.parametrize("frame", [b"data: a\n\n", b"id: 1\ndata: a\n\n"])
async def test_a_file_that_is_sent_by_its_path_is_read(hub, tmp_path, frame):
    file = tmp_path / "answer.sse"
    file.write_bytes(frame * 10_000)
    app = Resumable(FileResponse(file, media_type="text/event-stream"), hub)

    call = await Call(app, extensions={"http.response.pathsend": {}})

    assert (call.data, call.finished) == (["a"] * 10_000, True)


@pytest.mark.parametrize(
    ("kind", "last"), [("http.response.push", None), ("http.response.zerocopysend", "error")]
)
async def test_another_message_is_not_taken_for_the_end_of_the_body(hub, kind, last):
    async def route(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": SSE})
        await send({"type": kind})
        await send({"type": "http.response.body", "body": b"data: a\n\n"})

    call = await Call(Resumable(route, hub))

    assert [event.event for event in call.events] == [last]


AG_UI_REQUEST = b'{"threadId":"t","runId":"r","messages":["%b"]}' % (b"x" * 5000)
AI_SDK_REQUEST = b'{"id":"c","messages":["%b"],"trigger":"submit-message"}' % (b"x" * 5000)


@pytest.mark.parametrize(
    ("request_body", "events", "error"),
    [
        (AG_UI_REQUEST, [], b'data: {"type":"RUN_ERROR"'),
        (AG_UI_REQUEST, [b"data: own\n\n"], b"event: error"),
        (AI_SDK_REQUEST, [], b'data: {"type":"error"'),
        (AI_SDK_REQUEST, [b'data: {"type":"start"}\n\n'], b'data: {"type":"error"'),
        (AI_SDK_REQUEST, [b'data: {"type":"own"}\n\n'], b"event: error"),
        (json.dumps([AI_SDK_REQUEST.decode()]).encode(), [], b"event: error"),
    ],
    ids=range(6),
)
async def test_the_request_shows_the_form_of_an_error_until_an_event_belies_it(
    request_body, events, error
):
    async with Hub() as hub:
        route, parts = App(), (request_body[:9], request_body[9:-9], request_body[-9:])
        call = await Call(Resumable(route, hub), method="POST", body=parts).started()
        route.say(*events, OSError())

        assert (await call).body.split(b"\n\n")[-2].startswith(error)
