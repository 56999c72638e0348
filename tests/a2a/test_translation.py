import itertools

import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2, types
from a2a.types import StreamResponse
from google.protobuf.json_format import ParseDict

from midstream.a2a.versions import Spelling, translate, unwrap
from tests.a2a.streams import EVERY_EVENT, chunk, spelled

SPELLINGS = {
    "1.0-rest": Spelling.V1,
    "0.3-jsonrpc": Spelling.V03_JSONRPC,
    "0.3-rest": Spelling.V03_REST,
}


def parsed_by_sdk(result, binding):
    if binding == "0.3-jsonrpc":
        event = types.SendStreamingMessageSuccessResponse(result=result).result
        return result["kind"], without_false(event.model_dump(exclude_none=True))
    is_new = binding.startswith("1.0")
    return ParseDict(result, StreamResponse() if is_new else a2a_v0_3_pb2.StreamResponse())


def without_false(fields):
    return {name: value for name, value in fields.items() if value is not False}


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(SPELLINGS, 2)))
@pytest.mark.parametrize("event", EVERY_EVENT, ids=lambda event: next(iter(event)))
def test_an_event_is_translated_as_the_sdk_would_have_sent_it(event, source, target):
    ours = translate(*unwrap(spelled(event, source)), SPELLINGS[source], SPELLINGS[target])
    assert parsed_by_sdk(ours, target) == parsed_by_sdk(spelled(event, target), target)


def test_unknown_fields_survive():
    result = translate(*unwrap(chunk("x", later=[1])), Spelling.V1, Spelling.V03_JSONRPC)
    assert result["later"] == [1]
