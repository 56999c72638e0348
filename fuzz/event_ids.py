"""Fuzz the event id parser: python fuzz/event_ids.py -max_total_time=120

It must accept exactly `<task_id>:<ASCII digits>`, raise nothing but `InvalidEventId`, and give
positions that survive a trip over the wire or are refused by the encoder.
"""

import re
import sys

import atheris

with atheris.instrument_imports(include=["midstream"]):
    from midstream import InvalidEventId, InvalidField
    from midstream.sse import decode_event, encode_event, event_id, parse_event_id, resume_from


def check(raw):
    text = raw.decode(errors="surrogateescape")
    match = re.fullmatch("(.+):0*([0-9]{1,100})", text, re.DOTALL)
    position = match and (match[1], int(match[2]))
    assert resume_from(text) == position
    assert resume_from(raw) == (None if re.search("[\udc80-\udcff]", text) else position)
    try:
        task_id, seq = parse_event_id(text)
    except InvalidEventId:
        assert position is None
        return
    assert (task_id, seq) == position == parse_event_id(event_id(task_id, seq))
    try:
        encoded = encode_event(task_id, "name", seq, "payload")
    except InvalidField:
        assert re.search("[\r\n\0\udc80-\udcff]", task_id)
    else:
        assert resume_from(decode_event(encoded).id) == position


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
