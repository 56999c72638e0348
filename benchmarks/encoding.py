"""Events to bytes, beside FastAPI's `format_sse_event`."""

from collections.abc import Iterator

from fastapi.sse import format_sse_event

from benchmarks.harness import Contender, Options, Row, compare
from benchmarks.sse_inputs import recordings, to_json, values
from midstream.sse import decode, encode, encode_event

NAME = "content_block_delta"
TASK = "0b9f6c1e-52d7-4f0a-9c3e-7a1d8e4b2f60"


def run(options: Options) -> Iterator[Row]:
    def race(work, case, ours, theirs):
        def events(encoded):
            return list(decode(encoded))

        contender = Contender("midstream", ours, events)
        peer = Contender("fastapi", theirs, events)
        return compare(options, work, case, contender, [peer], goal=3)

    dicts = values(options.size(10_000))
    texts = [to_json(value) for value in dicts]
    ids = [f"{TASK}:{seq}" for seq in range(len(texts))]
    real = [event.data for stream in recordings("responses") for event in decode([stream])]

    cases = {
        "text": texts,
        "recorded text": real,
        "one word": [value["choices"][0]["delta"]["content"] for value in dicts],
        "text of several lines": [text.replace(",", ",\n") for text in texts],
        "text of 20 kB": [text * 90 for text in texts[::20]],
    }
    for case, payloads in cases.items():
        if payloads:
            yield race(
                "encode",
                case,
                lambda payloads=payloads: [encode(text) for text in payloads],
                lambda payloads=payloads: [format_sse_event(data_str=text) for text in payloads],
            )
    yield race(
        "encode",
        "text, event",
        lambda: [encode(text, event=NAME) for text in texts],
        lambda: [format_sse_event(data_str=text, event=NAME) for text in texts],
    )
    pairs = list(zip(texts, ids, strict=True))
    yield race(
        "encode",
        "text, event, id",
        lambda: [encode(text, event=NAME, id=id) for text, id in pairs],
        lambda: [format_sse_event(data_str=text, event=NAME, id=id) for text, id in pairs],
    )
    raw = [text.encode() for text in texts]
    yield race(
        "encode",
        "bytes, event",
        lambda: [encode(data, event=NAME) for data in raw],
        lambda: [format_sse_event(data_str=data.decode(), event=NAME) for data in raw],
    )
    yield race(
        "encode",
        "dict, event (peer: json.dumps)",
        lambda: [encode(value, event=NAME) for value in dicts],
        lambda: [format_sse_event(data_str=to_json(value), event=NAME) for value in dicts],
    )
    for case, payloads, serialize in (("text", texts, None), ("dict", dicts, to_json)):
        yield race(
            "encode_event",
            case,
            lambda payloads=payloads: [
                encode_event(TASK, NAME, seq, payload) for seq, payload in enumerate(payloads)
            ],
            lambda payloads=payloads, serialize=serialize: [
                format_sse_event(
                    data_str=serialize(payload) if serialize else payload,
                    event=NAME,
                    id=f"{TASK}:{seq}",
                )
                for seq, payload in enumerate(payloads)
            ],
        )
