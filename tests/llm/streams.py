"""Build streams of each dialect, and read them."""

import json
from dataclasses import dataclass

from midstream import MidstreamError, llm

DONE = b"data: [DONE]\n\n"


def frame(payload):
    if isinstance(payload, bytes):
        return payload
    kind = payload.get("type") if isinstance(payload, dict) else None
    head = f"event: {kind}\n" if isinstance(kind, str) and kind.isascii() else ""
    return f"{head}data: {json.dumps(payload)}\n\n".encode()


def body(*payloads):
    return b"".join(map(frame, payloads))


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@dataclass
class Outcome:
    events: list
    error: MidstreamError | None
    messages: list
    dialect: str | None

    @property
    def message(self):
        return self.messages[0]

    @property
    def calls(self):
        return [(call.id, call.name, call.arguments) for call in self.message.tool_calls]

    @property
    def raw(self):
        return [json.loads(event.data) for event in self.of(llm.OtherResponseEvent)]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def joined(self, kind, **where):
        events = self.of(kind)
        return "".join(e.delta for e in events if all(getattr(e, k) == where[k] for k in where))

    def comparable(self):
        return self.events, repr(self.error), self.messages


def read_chunks(chunks, **options):
    stream, events, error = llm.read(chunks, **options), [], None
    try:
        events.extend(stream)
    except MidstreamError as raised:
        error = raised
    return Outcome(events, error, stream.messages, stream.dialect)


def read(*payloads, **options):
    """Read the payloads one to a chunk, having checked that other cuts give the same."""
    outcome = read_chunks(list(map(frame, payloads)), **options)
    for chunks in ([body(*payloads)], cut(body(*payloads), 7)):
        assert read_chunks(chunks, **options).comparable() == outcome.comparable()
    return outcome


def read_whole(*payloads, **options):
    outcome = read(*payloads, **options)
    assert outcome.error is None
    assert_deltas_add_up(outcome)
    return outcome


def assert_deltas_add_up(outcome):
    for message in outcome.messages:
        choice = message.choice
        assert outcome.joined(llm.OutputTextDelta, choice=choice) == message.text
        assert outcome.joined(llm.ReasoningDelta, choice=choice) == message.reasoning
        assert outcome.joined(llm.RefusalDelta, choice=choice) == message.refusal
        for position, call in enumerate(message.tool_calls):
            if call.done:
                where = {"choice": choice, "call": position}
                assert outcome.joined(llm.FunctionCallArgumentsDelta, **where) == call.arguments
                assert llm.FunctionCallArgumentsDone(call.arguments, **where) in outcome.events


def chat(finish=None, index=0, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    return {"id": "c1", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def response(kind, **members):
    return {"type": f"response.{kind}", **members}


def response_ending(status="completed", **members):
    return response(status, response={"id": "r1", "model": "m", "status": status, **members})


RESPONSE_START = response("created", response={"id": "r1", "model": "m"})


def block_start(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def block_delta(index, kind, **members):
    delta = {"type": f"{kind}_delta", **members}
    return {"type": "content_block_delta", "index": index, "delta": delta}


def block_stop(index, **members):
    return {"type": "content_block_stop", "index": index, **members}


def message_start(**members):
    return {"type": "message_start", "message": {"id": "a1", "model": "m", **members}}


def message_ending(reason="end_turn", **usage):
    delta = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    return delta, {"type": "message_stop"}


def gemini(*parts, finish=None, **members):
    candidate = {"content": {"role": "model", "parts": list(parts)}, **members}
    if finish:
        candidate["finishReason"] = finish
    return {"candidates": [candidate], "responseId": "g1", "modelVersion": "m"}


def interaction(stage, **members):
    return {"event_type": f"interaction.{stage}", "interaction": {"id": "i1", **members}}


def step(stage, index, **members):
    member = {"start": "step", "delta": "delta"}.get(stage)
    return {"event_type": f"step.{stage}", "index": index} | ({member: members} if member else {})


DIALECTS = ["chat", "responses", "anthropic", "gemini", "interactions"]


def answer(dialect, *texts):
    """The payloads of a whole answer. The last one is its end marker."""
    if dialect == "chat":
        return [chat(role="assistant"), *(chat(content=text) for text in texts), chat("stop")]
    if dialect == "responses":
        deltas = (response("output_text.delta", delta=text) for text in texts)
        return [RESPONSE_START, *deltas, response_ending()]
    if dialect == "anthropic":
        opening = message_start(), block_start(0, type="text", text="")
        deltas = (block_delta(0, "text", text=text) for text in texts)
        return [*opening, *deltas, block_stop(0), *message_ending()]
    if dialect == "interactions":
        opening = interaction("created", model="m"), step("start", 0, type="model_output")
        deltas = (step("delta", 0, type="text", text=text) for text in texts)
        return [*opening, *deltas, interaction("completed", status="completed")]
    return [*(gemini({"text": text}) for text in texts), gemini(finish="STOP")]
