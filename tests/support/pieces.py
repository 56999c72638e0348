"""Reads a stream over real connections that are dropped on purpose."""

import httpx2

from midstream.sse import Decoder


def read_in_pieces(method, url, offsets):
    """Drop the connection after each of `offsets` bytes, resume, and return all the events."""
    events = []
    headers = {}
    with httpx2.Client(timeout=20) as client:
        for offset in [*offsets, None]:
            with client.stream(method, url, headers=headers) as response:
                if response.status_code == 204:
                    break
                assert response.status_code == 200
                if location := response.headers.get("midstream-location"):
                    method, url = "GET", response.url.join(location)
                body = b""
                for chunk in response.iter_raw():
                    body += chunk
                    if offset is not None and len(body) >= offset:
                        break
            events += Decoder().push(body[:offset])
            if events:
                headers = {"Last-Event-ID": events[-1].id}
            assert offset is not None or body.endswith(b": end\n")
    return events
