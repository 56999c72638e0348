"""The Server-Sent Events wire format: bytes to events and back, with no I/O."""

from midstream.sse._blocks import decode_event, frame_data, split_frames
from midstream.sse._decoding import Decoder, FrameDecoder, adecode, decode
from midstream.sse._ids import event_id, parse_event_id, resume_from
from midstream.sse._records import Event
from midstream.sse.encoding import encode, encode_event, keep_alive

__all__ = [
    "Decoder",
    "Event",
    "FrameDecoder",
    "adecode",
    "decode",
    "decode_event",
    "encode",
    "encode_event",
    "event_id",
    "frame_data",
    "keep_alive",
    "parse_event_id",
    "resume_from",
    "split_frames",
]
