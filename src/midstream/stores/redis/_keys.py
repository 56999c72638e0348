"""The names of keys and channels."""

from urllib.parse import unquote


def _escape(text: str) -> bytes:
    """Without braces, the text can neither begin nor end a hash tag."""
    return text.replace("%", "%25").replace("{", "%7B").replace("}", "%7D").encode()


class Keys:
    """The names under one prefix. A stream's state key also names its channel."""

    def __init__(self, prefix: str) -> None:
        self._prefix = _escape(prefix)
        self.shared = [
            b"%b:{all}:%b" % (self._prefix, name) for name in (b"format", b"catalog", b"index")
        ]
        self.endings = self._prefix + b":{all}:endings"

    def of(self, stream_id: str) -> tuple[bytes, bytes]:
        """A stream's state and its log."""
        stem = b"%b:{%b}" % (self._prefix, _escape(stream_id))
        return stem + b":state", stem + b":log"

    def of_name(self, name: str) -> tuple[bytes]:
        return (b"%b:{%b}:key" % (self._prefix, _escape(name)),)

    def stream_id(self, state: bytes) -> str:
        return unquote(state[len(self._prefix) + len(":{") : -len("}:state")].decode())
