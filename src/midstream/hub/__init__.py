"""The stream log: every event once and in order, from memory, SQLite, Redis or PostgreSQL."""

from midstream.hub._hub import Hub
from midstream.hub._observer import Observer
from midstream.hub._producing import Writer
from midstream.hub._readers import Resume
from midstream.hub._reply import Reply
from midstream.hub._stream import Status
from midstream.hub._sync import SyncHub, SyncReply, SyncTopic, SyncWriter
from midstream.hub._topic import Topic
from midstream.stores.contract import State

__all__ = [
    "Hub",
    "Observer",
    "Reply",
    "Resume",
    "State",
    "Status",
    "SyncHub",
    "SyncReply",
    "SyncTopic",
    "SyncWriter",
    "Topic",
    "Writer",
]
