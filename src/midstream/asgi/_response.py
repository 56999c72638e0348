"""Which of an app's responses become streams, and what happens to their headers."""

from midstream.asgi._delivery import start_message
from midstream.asgi._types import Headers, Message
from midstream.hub import Reply

# They describe the app's bytes, which are not the ones that go out.
_BODY_HEADERS = {b"content-length", b"transfer-encoding", b"etag", b"midstream-location"}


def headers_of(start: Message) -> Headers:
    return [(bytes(name).lower(), bytes(value)) for name, value in start.get("headers", ())]


def is_event_stream(start: Message, headers: Headers) -> bool:
    """Whether this is a `200 text/event-stream` whose body can be read as it is."""
    values = dict(headers)
    media_type = values.get(b"content-type", b"").partition(b";")[0]
    return (
        start["status"] == 200
        and media_type.strip().lower() == b"text/event-stream"
        and values.get(b"content-encoding", b"identity").lower() == b"identity"
        and not start.get("trailers")
    )


def first_start(reply: Reply, app_headers: Headers, location: bytes) -> Message:
    """The start of a stream's first response, with the app's headers and the location."""
    start = start_message(reply)
    replaced = _BODY_HEADERS | {name for name, _ in start["headers"]}
    start["headers"] += [
        *((name, value) for name, value in app_headers if name not in replaced),
        *location_headers(location),
    ]
    return start


def location_headers(location: bytes) -> Headers:
    return [
        (b"midstream-location", location),
        (b"access-control-expose-headers", b"Midstream-Location, Midstream-Heartbeat"),
    ]
