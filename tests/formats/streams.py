"""Small whole streams of each kind, and a way to run one through an intake."""

import json

from midstream.a2a.versions import Spelling
from midstream.formats import Intake, a2a_format, format_of

DONE = b"data: [DONE]"
AGENT = a2a_format(Spelling.V1, "7")
AI_SDK = format_of("ai-sdk")


def data(value):
    return b"data: " + json.dumps(value).encode()


def typed(type, **members):
    return b"event: %b\n%b" % (type.encode(), data({"type": type, **members}))


def chat(finish=None, **delta):
    return data({"model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def gemini(text, **members):
    content = {"role": "model", "parts": [{"text": text}]}
    return data({"candidates": [{"content": content, **members}], "modelVersion": "m"})


def status(state):
    update = {"taskId": "t", "contextId": "c", "status": {"state": state}}
    return data({"jsonrpc": "2.0", "id": 7, "result": {"statusUpdate": update}})


def session(type, **members):
    return typed(f"agent.session.{type}", event_id="e", **members)


def interaction(type, **members):
    return data({"event_type": type, **members})


WHOLE = {
    "chat": [chat(role="assistant"), chat(content="No"), chat(content="w"), chat("stop"), DONE],
    "responses": [
        typed("response.created", response={"id": "r", "model": "m", "output": []}),
        typed("response.output_text.delta", output_index=0, content_index=0, delta="Hi"),
        typed("response.completed", response={"id": "r", "status": "completed", "output": []}),
    ],
    "anthropic": [
        typed("message_start", message={"id": "a", "model": "m", "content": []}),
        typed("content_block_start", index=0, content_block={"type": "text", "text": "Hi"}),
        typed("content_block_stop", index=0),
        typed("message_delta", delta={"stop_reason": "end_turn"}),
        typed("message_stop"),
    ],
    "gemini": [gemini("Do not"), gemini(" go"), gemini(".", finishReason="STOP")],
    "interactions": [
        interaction("interaction.created", interaction={"id": "i", "model": "m"}),
        interaction("step.delta", index=0, delta={"type": "text", "text": "Hi"}),
        interaction("interaction.completed", interaction={"id": "i", "status": "completed"}),
    ],
    "agent-session": [
        session("turn.created", turn={"id": "t"}),
        session("turn.output_text.delta", delta="agent.session.idle"),
        session("turn.completed", turn={"id": "t"}),
    ],
    "ag-ui": [
        data({"type": "RUN_STARTED", "threadId": "t", "runId": "r"}),
        data({"type": "TEXT_MESSAGE_CHUNK", "messageId": "m", "delta": '"type":"RUN_FINISHED"'}),
        data({"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}),
    ],
}  # fmt: skip


def body(frames):
    return b"".join(frame + b"\n\n" for frame in frames)


def take(chunks, format=None, *, max_event_bytes=1 << 26, **options):
    """The intake after a clean end, and the frames that it gave."""
    intake = Intake(format, max_event_bytes=max_event_bytes, **options)
    chunks = [chunks] if isinstance(chunks, bytes) else chunks
    frames = [frame for chunk in chunks for frame in intake.push(chunk)]
    return intake, frames + intake.finish()
