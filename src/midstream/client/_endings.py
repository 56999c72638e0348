"""Tell a stream's last event by its content, for callers that stop reading there."""

from midstream.sse._fields import parse_frame


def is_last_frame(frame: bytes) -> bool:
    fields = parse_frame(frame)
    return fields.event == b"error" or fields.data == b"[DONE]"
