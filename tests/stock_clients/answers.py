"""One answer, in the events of each API that a stock client reads."""

from tests.support.models import TEXT, WORDS, anthropic_frames, chat_frames, frame, responses_frames

DONE = b"data: [DONE]\n\n"


def _agent_session():
    def event(type, **members):
        ids = {"event_id": "evt_1", "session_id": "sess_1", "turn_id": "turn_1"}
        return frame({"type": f"agent.session.{type}", **ids, **members}, named=True)

    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return [
        event("turn.created", turn={"id": "turn_1", "status": "in_progress"}),
        *(event("turn.output_text.delta", **place, delta=word) for word in WORDS),
        event("turn.output_text.done", **place, text=TEXT),
        event("turn.completed", turn={"id": "turn_1", "status": "completed"}),
    ]


def _gemini():
    candidates = [{"content": {"role": "model", "parts": [{"text": word}]}} for word in WORDS]
    candidates[-1]["finishReason"] = "STOP"
    return [frame({"candidates": [each]}).replace(b"\n", b"\r\n") for each in candidates]


def _interactions():
    def event(type, **members):
        return b"event: %b\n%b" % (type.encode(), frame({"event_type": type, **members}))

    return [
        event("interaction.created", interaction={"id": "i1", "status": "in_progress"}),
        event("step.start", index=0, step={"type": "model_output"}),
        *(event("step.delta", index=0, delta={"type": "text", "text": word}) for word in WORDS),
        event("step.stop", index=0),
        event("interaction.completed", interaction={"id": "i1", "status": "completed"}),
        b"event: done\n" + DONE,
    ]


def _ai_sdk():
    parts = [
        {"type": "start"},
        {"type": "text-start", "id": "t"},
        *({"type": "text-delta", "id": "t", "delta": word} for word in WORDS),
        {"type": "text-end", "id": "t"},
        {"type": "finish", "finishReason": "stop"},
    ]
    return [*map(frame, parts), DONE]


def _ag_ui():
    run = {"threadId": "thread", "runId": "run"}
    events = [
        {"type": "RUN_STARTED", **run},
        {"type": "TEXT_MESSAGE_START", "messageId": "m", "role": "assistant"},
        *({"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": word} for word in WORDS),
        {"type": "TEXT_MESSAGE_END", "messageId": "m"},
        {"type": "RUN_FINISHED", **run},
    ]
    return [*map(frame, events)]


def _chat_with_quick_retries():
    first, *rest = chat_frames(WORDS)
    return [b"retry: 10\n" + first, *rest]


ANSWERS = {
    "chat": chat_frames(WORDS),
    "responses": responses_frames(WORDS),
    "agent-session": _agent_session(),
    "anthropic": anthropic_frames(WORDS),
    "gemini": _gemini(),
    "interactions": _interactions(),
    "ai-sdk": _ai_sdk(),
    "ag-ui": _ag_ui(),
    "event-source": _chat_with_quick_retries(),
    "fetch-event-source": _chat_with_quick_retries(),
    "numbers": [b"retry: 0\ndata: 0\n\n", b"data: 1\n\n"],
}
