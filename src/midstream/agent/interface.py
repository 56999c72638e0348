"""What the relay uses of the agent layer."""

from typing import Any

import msgspec

from midstream.agent._calls import parse_call
from midstream.asgi.messages import Scope
from midstream.formats import Format


class _JsonRpc(msgspec.Struct):
    """The parameters are skipped, since they may hold large files."""

    method: str
    id: Any = None


def format_of_call(scope: Scope, body: bytes) -> Format | None:
    """The format of the answer, if this request is one of A2A's streaming calls."""
    members = None
    if b'"jsonrpc"' in body:
        try:
            members = msgspec.structs.asdict(msgspec.json.decode(body, type=_JsonRpc))
        except (ValueError, RecursionError):
            return None
    call = parse_call(scope, members)
    return None if call is None else call.envelope
