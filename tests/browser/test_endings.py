"""The client's verdict on other servers' recorded answers, beside the reader's."""

import json
import re
from pathlib import Path

from midstream import MidstreamError, StreamTruncated, llm
from tests.support.environment import shared
from tests.support.node import run_script


def reader_error(body):
    reader = llm.Reader()
    try:
        reader.push(body)
        reader.finish()
    except MidstreamError as error:
        return error
    return None


def test_no_whole_recording_raises_and_every_truncated_one_does(tmp_path):
    expected = {}
    for dialect in ("chat", "responses", "anthropic", "gemini"):
        for path in sorted(shared(f"recordings/{dialect}").glob("*.sse")):
            body = path.read_bytes()
            lacks_signature = dialect == "responses" and b"response.created" not in body
            if lacks_signature or reader_error(body):
                continue
            expected[str(path), len(body)] = False
            # The first events may not show the kind yet.
            ends = [blank.end() for blank in re.finditer(rb"\n\r?\n", body)][4:]
            for length in {*ends[len(ends) // 2 :][:1], *ends[-3:]}:
                error = reader_error(body[:length])
                if error is None or isinstance(error, StreamTruncated):
                    expected[str(path), length] = error is not None
    orders = tmp_path / "orders.json"
    orders.write_text(json.dumps(list(expected)))

    verdicts = run_script(Path(__file__).with_name("verdicts.js"), orders)

    pairs = zip(expected.items(), verdicts, strict=True)
    assert [case for (case, truncated), verdict in pairs if verdict != truncated] == []
    assert set(verdicts) == {False, True}
