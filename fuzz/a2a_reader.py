"""Fuzz `midstream.a2a.Reader`: python fuzz/a2a_reader.py -max_total_time=120

Only a `MidstreamError` may come out, and the result may not depend on how the bytes were cut.
Random bytes are seldom JSON, so most inputs choose a tree of the protocol's own words instead.
"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["midstream"]):
    from midstream import MidstreamError
    from midstream.a2a import Reader
    from midstream.a2a.versions import Spelling, translate, unwrap

KEYS = [
    *("result", "error", "code", "task", "message", "statusUpdate", "artifactUpdate", "kind", "id"),
    *("taskId", "messageId", "status", "state", "final", "artifact", "artifacts", "artifactId"),
    *("append", "history", "role", "parts", "content", "text", "data", "file", "raw", "bytes"),
    *("fileWithBytes", "metadata"),
]
LEAVES = [
    *("task", "message", "status-update", "artifact-update", "completed", "TASK_STATE_WORKING"),
    *("agent", "QQ==", "", "é\ud83d", None, True, False, -1, 2**70, float("nan")),
]
PREFIXES = [b"data: ", b"data:", b"event: error\ndata: ", b""]


def tree(choices, depth=0):
    shape = choices.ConsumeIntInRange(0, 3) if depth < 7 else 0
    if shape == 0:
        return choices.PickValueInList(LEAVES)
    size = range(choices.ConsumeIntInRange(0, 4))
    if shape == 1:
        return [tree(choices, depth + 1) for _ in size]
    return {choices.PickValueInList(KEYS): tree(choices, depth + 1) for _ in size}


def outcome(chunks):
    reader, events, error = Reader(max_event_bytes=2000), [], None
    try:
        for chunk in chunks:
            events += reader.push(chunk)
        events += reader.finish()
    except MidstreamError as raised:
        events, error = events + raised.events, type(raised)
    task = reader.task
    return repr((events, error, task.id, task.state, task.text, task.artifacts, task.error))


def check(data):
    choices = atheris.FuzzedDataProvider(data)
    step = choices.ConsumeIntInRange(1, 64)
    body = b""
    for _ in range(choices.ConsumeIntInRange(0, 4)):
        payload = tree(choices)
        body += choices.PickValueInList(PREFIXES) + json.dumps(payload).encode() + b"\n\n"
        if found := unwrap(payload):
            source, target = (choices.PickValueInList(list(Spelling)) for _ in range(2))
            translate(*found, source, target)
    body += choices.ConsumeBytes(choices.remaining_bytes())
    pieces = [body[start : start + step] for start in range(0, len(body), step)]
    assert outcome([body]) == outcome(pieces)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
