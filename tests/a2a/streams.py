"""One set of events, as the official SDK writes them in each version and binding."""

import json

from a2a.compat.v0_3 import conversions, proto_utils
from a2a.types import StreamResponse
from google.protobuf.json_format import MessageToDict, ParseDict

from midstream.a2a import Reader

BINDINGS = ["1.0-jsonrpc", "1.0-rest", "0.3-jsonrpc", "0.3-rest"]
IDS = {"taskId": "t", "contextId": "c"}
EVERY_PART = [
    {"text": "é 😀\u2028\n"},
    {"data": {"data": {"n": 1.5}, "kind": "text", "none": None}},
    {"raw": "AAEC/w==", "mediaType": "image/png", "filename": "dot.png"},
    {"url": "https://example.org/a.pdf", "mediaType": "application/pdf"},
]


def message(role, *parts):
    return {"messageId": "m", "role": f"ROLE_{role}", "parts": list(parts), **IDS}


def task(state, **fields):
    status = {"state": f"TASK_STATE_{state}"}
    return {"task": {"id": "t", "contextId": "c", "status": status, **fields}}


def status(state, text=None):
    said = {"message": message("AGENT", {"text": text})} if text else {}
    return {"statusUpdate": {"status": {"state": f"TASK_STATE_{state}", **said}, **IDS}}


def chunk(text, artifact="a", **fields):
    piece = {"artifactId": artifact, "parts": [{"text": text}]}
    return {"artifactUpdate": {"artifact": piece, **IDS, **fields}}


EVERY_EVENT = [
    task(
        "SUBMITTED",
        history=[message("USER", *EVERY_PART)],
        artifacts=[{"artifactId": "a", "name": "first", "parts": EVERY_PART}],
    ),
    status("WORKING", "thinking"),
    {"artifactUpdate": {"artifact": {"artifactId": "b", "parts": EVERY_PART}, **IDS}},
    chunk("more", "b", append=True, lastChunk=True),
    {"message": message("AGENT", *EVERY_PART)},
    *map(status, ["INPUT_REQUIRED", "AUTH_REQUIRED", "FAILED", "CANCELED", "COMPLETED"]),
]


def spelled(event, binding):
    """A 1.0 event as the `result` of `binding`."""
    if binding.startswith("1.0"):
        return json.loads(json.dumps(event))
    result = conversions.to_compat_stream_response(ParseDict(event, StreamResponse()), 1).result
    if binding == "0.3-jsonrpc":
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)
    return MessageToDict(proto_utils.ToProto.stream_response(result))


def stream(events, binding="1.0-jsonrpc"):
    payloads = [spelled(event, binding) for event in events]
    if binding.endswith("jsonrpc"):
        payloads = [{"jsonrpc": "2.0", "id": 1, "result": result} for result in payloads]
    return frames(*payloads)


def frames(*payloads):
    return b"".join(
        b"data: %b\r\n\r\n" % json.dumps(payload, ensure_ascii=False).encode()
        for payload in payloads
    )


def read(body, **options):
    reader = Reader(**options)
    return reader.push(body) + reader.finish(), reader.task
