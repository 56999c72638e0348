"""The client's own exceptions, which are httpx2's too."""

import httpx2

from midstream.errors import MidstreamError, StreamTruncated


class ResumeFailed(httpx2.TransportError, MidstreamError):
    """A stream was cut and cannot be resumed. All that came before the cut was delivered.

    `status_code` is that of the server's refusal, or `None` if the server did not refuse.
    `last_event_id` is the id of the last event delivered, or `""`.
    """

    def __init__(
        self,
        message: str,
        *,
        request: httpx2.Request | None = None,
        status_code: int | None = None,
        last_event_id: str = "",
    ) -> None:
        super().__init__(message, request=request)
        self.status_code = status_code
        self.last_event_id = last_event_id


class AnswerTruncated(httpx2.RemoteProtocolError, StreamTruncated):
    """Another server ended its stream in mid-answer. All that came before was delivered."""


class NotAnEventStream(httpx2.HTTPStatusError, MidstreamError):
    """The answer to `events()` has an error status or another content type.

    `response` has its status and headers, and the message quotes the start of its body.
    """
