"""What the resuming client adds to an SDK's CPU time on a stream that is not cut.

The server is another process, and sends each event as an HTTP chunk of its own or many at once.
A provider's stream has no ids, and the client judges how it ends.
The goal of under 15% more is a ratio of 0.87.
"""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import anthropic
import httpx2
import openai

from benchmarks.harness import Contender, Options, Row, compare
from midstream.client import AsyncClient, Client
from tests.support.models import FRAMES, MESSAGES, WORDS

GOAL = 0.87
HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
    b"connection: close\r\n"
)
STREAM_ID = b"ms_" + b"5f" * 16
CHAT, MESSAGES_PATH = "/v1/chat/completions", "/v1/messages"


def response(path: str, words: int, per_chunk: int, resumable: bool) -> bytes:
    frames = FRAMES[path]([WORDS[index % len(WORDS)] for index in range(words)])
    head, ending = HEAD, []
    if resumable:
        head += b"midstream-location: ?midstream=%b\r\n" % STREAM_ID
        ending = [b": end\n"]
        frames = [b"%bid: %b:%d\n\n" % (f[:-1], STREAM_ID, seq) for seq, f in enumerate(frames)]
    chunks = [b"".join(frames[at : at + per_chunk]) for at in range(0, len(frames), per_chunk)]
    return head + b"\r\n" + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in [*chunks, *ending, b""])


def serve(listener: socket.socket, answer: bytes) -> None:
    while True:
        connection, _ = listener.accept()
        with connection:
            try:
                connection.recv(65536)
                connection.sendall(answer)
                while connection.recv(65536):
                    pass
            except OSError:
                pass


@contextmanager
def server(answer: bytes) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener, answer), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.join()


def contender(
    name: str, client, path: str, url: str, calls: int, loop: asyncio.Runner
) -> Contender:
    is_async = isinstance(client, httpx2.AsyncClient)
    settings = {"base_url": url, "api_key": "key", "http_client": client}
    if path == CHAT:
        resource = (openai.AsyncOpenAI if is_async else openai.OpenAI)(**settings).chat.completions
    else:
        sdk = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        resource = sdk(**settings).messages

    def create():
        return resource.create(model="mock", messages=MESSAGES, max_tokens=9, stream=True)

    async def read_async():
        return [event for _ in range(calls) async for event in await create()]

    def read():
        return [event for _ in range(calls) for event in create()]

    return Contender(name, (lambda: loop.run(read_async())) if is_async else read)


def run(options: Options) -> Iterator[Row]:
    long = options.size(4000)
    shapes = {
        "an event a chunk": (long, 1, 1, True),
        "64 events a chunk": (long, 64, 1, True),
        "answers of 50 events": (50, 1, options.size(40), True),
        "straight at a provider": (long, 1, 1, False),
    }
    kinds = {"sync": (Client, httpx2.Client), "async": (AsyncClient, httpx2.AsyncClient)}
    for sdk, path in ("openai", CHAT), ("anthropic", MESSAGES_PATH):
        for shape, (words, per_chunk, calls, resumable) in shapes.items():
            answer = response(path, words, per_chunk, resumable)
            with server(answer) as url, asyncio.Runner() as loop:
                for kind, (ours, plain) in kinds.items():
                    yield compare(
                        options,
                        "client",
                        f"{sdk}, {kind}, {shape}",
                        contender("midstream", ours(), path, url, calls, loop),
                        [contender("httpx2 alone", plain(), path, url, calls, loop)],
                        amount=words * calls,
                        goal=GOAL,
                    )
