import asyncio
import json
import re
import signal
import subprocess

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from midstream.asgi import Resumable
from midstream.hub import Hub
from tests.cli.reading import COMMAND, read
from tests.support.models import FRAMES, TEXT, WORDS, MockModel, chat_frames
from tests.support.proxy import CLOSE, CUT, FaultyProxy
from tests.support.servers import free_port, running, serving
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
WHOLE = b"".join(chat_frames(WORDS))


@pytest.fixture
def model():
    return MockModel()


@pytest.fixture
def server(model):
    with serving(Resumable(model, Hub())) as url:
        yield url


@pytest.fixture(scope="module")
def other_server():
    async def echo(request):
        seen = {
            **request.headers,
            "method": request.method,
            "body": (await request.body()).decode(),
        }
        return Response(f"data: {json.dumps(seen)}\n\n", media_type="text/event-stream")

    async def numbers(request):
        first = int(request.headers.get("last-event-id", -1)) + 1
        body = "".join(f"id: {number}\ndata: {number}\n\n" for number in range(first, 50))
        return Response(body, media_type="text/event-stream")

    async def lingering(request):
        async def frames():
            yield WHOLE.replace(request.query_params.get("without", "").encode(), b"")
            while True:
                await asyncio.sleep(float(request.query_params["heartbeat"]))
                yield b": still here\n\n"

        return StreamingResponse(frames(), media_type="text/event-stream")

    routes = [
        Route("/lingering", lingering),
        Route("/echo", echo, methods=["GET", "POST"]),
        Route("/numbers", numbers),
        Route("/file", Response(WHOLE, media_type="application/octet-stream")),
        Route("/page", Response("<html>Welcome</html>", media_type="text/html")),
        Route("/denied", JSONResponse({"error": {"message": "Wrong key"}}, 401)),
        Route("/ended", Response(status_code=204)),
    ]
    with serving(Starlette(routes=routes)) as url:
        yield url


@pytest.mark.parametrize("path", FRAMES)
def test_a_cut_answer_is_resumed_and_summed_up(model, server, path):
    model.delay = 0.01
    with FaultyProxy(server, faults=[CUT, CLOSE], after=(700, 2000)) as proxy:
        result = read(proxy.url + path, "-d", "{}", "-H", "Authorization: Bearer k")
    assert (result.exit_code, result.stdout) == (0, TEXT + "\n")
    *notes, summary = result.stderr.splitlines()
    assert len(notes) == proxy.counts.total() > 1
    assert all(note.startswith("midstream: reconnecting") for note in notes)
    assert re.fullmatch(
        r"midstream: complete, stop reason stop, 5 input and 30 output tokens, ([\d,]+ tokens/s, )?"
        rf"first token after [\d.]+ s, {len(notes)} reconnections",
        summary,
    )
    assert model.calls == {path: 1}
    assert "DELETE" not in proxy.methods


def test_headers_and_body_are_sent(other_server, tmp_path):
    (tmp_path / "body").write_bytes('{"é": 1}'.encode())
    options = ["-d", f"@{tmp_path}/body", "-H", "X-One:1", "-H", "accept: */*", "--events", "-q"]
    result = read(f"{other_server}/echo", *options)
    seen = json.loads(json.loads(result.stdout)["data"])
    assert (seen["method"], seen["body"], result.stderr) == ("POST", '{"é": 1}', "")
    assert (seen["content-type"], seen["x-one"], seen["accept"]) == ("application/json", "1", "*/*")


def test_another_servers_events_are_resumed_by_their_ids(other_server):
    with FaultyProxy(other_server, after=(100, 200)) as proxy:
        result = read(f"{proxy.url}/numbers", "--events")
    assert result.exit_code == 0
    assert [int(json.loads(line)["data"]) for line in result.stdout.splitlines()] == [*range(50)]


@pytest.mark.parametrize("options", [[], ["-d", "{}"]], ids=["GET", "POST"])
def test_a_cut_that_cannot_be_resumed_repeats_nothing(model, options):
    with serving(model) as url, FaultyProxy(url, after=(1000, 1000)) as proxy:
        result = read(proxy.url + CHAT, *options)
    assert result.exit_code == 1
    assert result.stdout.startswith("Rivers run")
    assert TEXT.startswith(result.stdout.rstrip())
    assert re.fullmatch("midstream: the stream was cut.*\n", result.stderr)
    assert model.calls.total() == 1


@pytest.mark.parametrize(
    "query", ["heartbeat=3600", "heartbeat=0.01", "heartbeat=3600&without=data:%20[DONE]"]
)
def test_it_does_not_wait_for_a_server_that_keeps_its_connection_open(
    other_server, query, monkeypatch
):
    monkeypatch.setattr("midstream.cli._reading.WAIT_AFTER_STOP_REASON", 0.1)
    result = read(f"{other_server}/lingering?{query}")
    assert (result.exit_code, result.stdout) == (0, TEXT + "\n")


def test_a_recording_on_a_static_server_is_read(other_server):
    assert read(f"{other_server}/file").stdout == TEXT + "\n"


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("{other}/denied?key=secret", "401 Unauthorized: 'Wrong key'"),
        ("{other}/page", "<html>Welcome"),
        ("{other}/ended", "nothing left"),
        ("http://127.0.0.1:{closed}/?key=secret", "the request failed"),
        ("http://", "the request failed"),
        ("http://127.0.0.1:port/", "the request failed"),
    ],
)
def test_a_failed_request_is_one_line(other_server, url, complaint):
    result = read(url.format(other=other_server, closed=free_port()))
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in line
    assert "secret" not in line


@pytest.mark.parametrize(("leave", "status"), [("interrupt", 130), ("close the pipe", 141)])
def test_text_arrives_live_and_leaving_stops_the_model(model, server, leave, status):
    model.words, model.delay = WORDS * 100, 0.05
    command = [*COMMAND, server + CHAT, "-d", "{}", "-q"]

    def hear_interrupts():  # A shell makes its background jobs ignore them.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(command, preexec_fn=hear_interrupts, **pipes) as process:
        assert process.stdout.read(7) == b"Rivers "
        process.send_signal(signal.SIGINT) if leave == "interrupt" else process.stdout.close()
        assert process.wait(30) == status
        assert process.stderr.read() == (b"midstream: interrupted\n" if status == 130 else b"")
    wait_until(lambda: model.abandoned)
