"""Tell a stream's last event by its content, for callers that stop reading there."""

from midstream import a2a, llm
from midstream.errors import MidstreamError, StreamFailed
from midstream.sse.fields import frame_payload, parse_frame
from midstream.sse.payloads import DONE, json_or_none


def is_last_frame(frame: bytes) -> bool:
    """Whether this frame alone ends a model's answer or an agent's turn, well or badly."""
    if (frame_payload(frame) or b"").strip() == DONE:
        return True
    model = llm.Reader()
    for reader in (model, a2a.Reader()):
        try:
            reader.push(frame + b"\n\n")
            reader.finish()
        except StreamFailed:
            # Readers take much for an error, such as any `message`, that other streams just say.
            return model.dialect is not None or _is_error(frame)
        except MidstreamError:
            # Anthropic's first event has a `message`, and must not be tried as an agent's reply.
            if model.dialect:
                return False
            continue
        # A chat chunk finishes its own choice, while others may run on.
        return model.dialect != "chat"
    return False


def _is_error(frame: bytes) -> bool:
    fields = parse_frame(frame)
    value = json_or_none(fields.data or b"")
    return fields.event == b"error" or (isinstance(value, dict) and bool(value.get("error")))
