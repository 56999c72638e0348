"""Generated event streams, and real ones, for the decoding and encoding suites."""

import json
import random
import re
from pathlib import Path

RECORDINGS = Path(__file__).resolve().parents[2] / "shared" / "recordings"

# About one token in eight is not ASCII.
TOKENS = [
    *(f" {word}" for word in re.findall(r"\w+", "the stream of a model is read in order " * 3)),
    *(",", ".\n", " café", " 日本語", " 🙂", " —"),
]

SHAPES = {
    "data": "data: {data}\n\n",
    "event": "event: {name}\ndata: {data}\n\n",
    "id": "id: ms_5f0c1d7e9a3b4c6d8e2f1a0b9c8d7e6f:{seq}\nevent: {name}\ndata: {data}\n\n",
    "CRLF": "id: {seq}\r\nevent: {name}\r\ndata: {data}\r\n\r\n",
}
OTHER_SHAPES = {
    "id without event": "id: {seq}\ndata: {data}\n\n",
    "id after event": "event: {name}\nid: {seq}\ndata: {data}\n\n",
    "id after data": "event: {name}\ndata: {data}\nid: {seq}\n\n",
    "no space after the colon": "id:{seq}\nevent:{name}\ndata:{data}\n\n",
    "five comments an event": ": a comment\n" * 5 + "data: {data}\n\n",
    "retry in each event": "retry: 3000\ndata: {data}\n\n",
    "tiny events": "data: {seq}\n\n",
    "three data lines": "data: [\ndata: {data}\ndata: ]\n\n",
}


def values(count: int) -> list[dict]:
    """Chunks like those of Chat Completions, of about 230 bytes as JSON."""
    return [
        {
            "id": "chatcmpl-9f8e7d6c5b4a39281706f5e4d3c2b",
            "object": "chat.completion.chunk",
            "created": 1767225600,
            "model": "example-model-2026-01-01",
            "choices": [{"index": 0, "delta": {"content": token}, "finish_reason": None}],
        }
        for token in random.Random(0).choices(TOKENS, k=count)
    ]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def frames(template: str, count: int) -> list[bytes]:
    return [
        template.format(data=to_json(value), name="content_block_delta", seq=seq).encode()
        for seq, value in enumerate(values(count))
    ]


def cut(stream: bytes, size: int) -> list[bytes]:
    return [stream[start : start + size] for start in range(0, len(stream), size)]


def recordings(folder: str) -> list[bytes]:
    """The real streams of one dialect that end with a blank line; none if they are absent."""
    streams = (path.read_bytes() for path in sorted((RECORDINGS / folder).glob("*.sse")))
    return [stream for stream in streams if stream.endswith((b"\n\n", b"\r\n\r\n"))]
