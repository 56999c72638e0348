"""The stream log: every event once and in order, from memory, SQLite or Redis."""

from midstream.hub._hub import Hub
from midstream.hub._observer import Observer
from midstream.hub._presence import Resume
from midstream.hub._reply import Reply
from midstream.hub._status import Status
from midstream.hub._writer import Writer
from midstream.stores.contract import State

__all__ = ["Hub", "Observer", "Reply", "Resume", "State", "Status", "Writer"]
