"""The location of a replay, which has no stream of its own.

A ticket spells out the call that was replayed. It needs no secrecy, since the agent is asked again
each time that it is used. But it says where to ask, so only one that was issued here counts: a key
of its name shows that.
"""

import asyncio
import base64
from contextlib import suppress

import msgspec

from midstream.agent._calls import Call
from midstream.errors import StoreUnavailable
from midstream.hub.interface import Session, key_name, unknown

PREFIX = "task."
LONGEST = 4096  # proxies refuse a much longer header


def write(call: Call, after: int) -> str:
    text = base64.urlsafe_b64encode(msgspec.json.encode([call, after]))
    return PREFIX + text.decode().rstrip("=")


async def validate(session: Session, ticket: str) -> None:
    await session.keys.bind(key_name("ticket", ticket), None, "issued")


async def keep_valid(session: Session, ticket: str) -> None:
    while True:
        await asyncio.sleep(session.limits.retention / 8)
        with suppress(StoreUnavailable):
            await validate(session, ticket)


async def redeem(session: Session, ticket: str) -> tuple[Call, int]:
    """The call and the seq that its replay began after. Raises `UnknownStream`."""
    if await session.keys.bound(key_name("ticket", ticket)) != ["issued"]:
        raise unknown(ticket)
    text = base64.urlsafe_b64decode(ticket.removeprefix(PREFIX) + "==")
    return msgspec.json.decode(text, type=tuple[Call, int])
