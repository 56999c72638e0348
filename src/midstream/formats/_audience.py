"""What one HTTP reader can take, as far as its request shows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from midstream.sse import wire

# A frame's data lines, and the blank line after them, with the other lines left out.
_OTHER_LINES: Final = re.compile(rb"^(?:(?!data(?::|$)).++\n?)++", re.MULTILINE)
_SPARE_NEWLINES: Final = re.compile(rb"\n\n\n+")


@dataclass(frozen=True, slots=True)
class Audience:
    """The needs of a reader. The default is any client that follows the standard.

    Attributes:
        browser: It runs in a browser.
        event_source: It is an `EventSource`, which needs an id before the first event.
        data_only: It is one of Google's SDKs, and takes nothing but `data:` lines.
        google: It is one of Google's SDKs, perhaps behind a client that strips the stream for it.
        agent_session: It is one of OpenAI's SDKs, reading an agent session.
    """

    browser: bool = False
    event_source: bool = False
    data_only: bool = False
    google: bool = False
    agent_session: bool = False


def audience_of(method: str, headers: Mapping[str, str]) -> Audience:
    """The reader behind a request, whose header names are in lower case."""
    browser = "sec-fetch-mode" in headers or headers.get("user-agent", "").startswith("Mozilla/")
    google_client = headers.get(wire.GOOGLE_HEADER, "").lower()
    google = "genai" in google_client
    return Audience(
        browser=browser,
        event_source=browser
        and method == "GET"
        and headers.get("accept", "").strip().lower() == "text/event-stream"
        and "no-cache" in headers.get("cache-control", "").lower(),
        data_only=google and wire.CLIENT_TOKEN not in google_client,
        google=google,
        agent_session="agents=" in headers.get("openai-beta", "").lower(),
    )


def strip_for_google(frames: bytes) -> bytes:
    """Whole frames with LF line ends, as their `data:` lines alone.

    Event names go too. The SDKs' `generateContent` streams fail on one or skip its event, and their
    Interactions streams go by the `event_type` in the data.
    """
    data = _OTHER_LINES.sub(b"", frames)
    # A frame without data has left its blank line behind.
    return _SPARE_NEWLINES.sub(b"\n\n", data).lstrip(b"\n")
