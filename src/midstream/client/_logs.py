"""Keeps stream ids out of the line that httpx2 logs for each request."""

import logging

import httpx2

from midstream.sse.wire import redact


def hide_stream_ids() -> None:
    """Safe to call again: a logger holds a filter once."""
    logging.getLogger("httpx2").addFilter(_shorten)


def _shorten(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            redact(str(value)) if isinstance(value, httpx2.URL) else value for value in record.args
        )
    return True
