import json
from types import MappingProxyType

import pytest
from a2a.compat.v0_3 import types
from a2a.types import StreamResponse as SdkStreamResponse
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given
from hypothesis import strategies as st

from midstream import InvalidField, InvalidPayload, a2a
from midstream.a2a import format_json_as_sse, format_response_as_sse
from midstream.sse import decode
from tests.a2a.streams import EVERY_EVENT, read, status, stream

SUCCESS = {"jsonrpc": "2.0", "id": 123, "result": {"a": "é"}}


def only_event(text):
    [event] = decode([text.encode()])
    return event


@pytest.mark.parametrize(
    "response", [SUCCESS, MappingProxyType(SUCCESS), a2a.SuccessResponse(123, {"a": "é"})]
)
@pytest.mark.parametrize("event_id", [0, "task:7"])
def test_the_data_comes_first_and_then_the_id(response, event_id):
    expected = f'data: {{"jsonrpc":"2.0","id":123,"result":{{"a":"é"}}}}\nid: {event_id}\n\n'
    assert format_response_as_sse(response, event_id) == expected


@pytest.mark.parametrize(
    "response",
    [
        a2a.ErrorResponse(None, a2a.AgentError(-32001, "gone")),
        types.JSONRPCErrorResponse(id=None, error=types.TaskNotFoundError(message="gone")),
    ],
)
def test_an_error_keeps_its_null_id(response):
    assert json.loads(only_event(format_response_as_sse(response, 1)).data) == {
        "jsonrpc": "2.0",
        "id": None,
        "error": {"code": -32001, "message": "gone"},
    }


def test_an_sdk_model_is_written_with_the_protocols_names_and_without_nulls():
    update = types.TaskStatusUpdateEvent(
        task_id="t", context_id="c", final=True, status=types.TaskStatus(state="completed")
    )
    text = format_response_as_sse(types.SendStreamingMessageSuccessResponse(id=1, result=update), 0)
    assert "null" not in text
    assert read(text.encode())[1].id == "t"


def test_our_types_give_what_the_sdk_reads():
    fields = {a2a.Task: "task", a2a.Message: "message", a2a.StatusUpdate: "status_update"}
    for event, original in zip(read(stream(EVERY_EVENT))[0], EVERY_EVENT, strict=True):
        result = a2a.StreamResponse(**{fields.get(type(event), "artifact_update"): event})
        text = format_response_as_sse(a2a.SuccessResponse(1, result), 0)
        sent = json.loads(only_event(text).data)["result"]
        assert MessageToDict(ParseDict(sent, SdkStreamResponse())) == sent == original


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_pretty_printed_json_stays_one_event(newline):
    pretty = json.dumps(status("COMPLETED"), indent=2).replace("\n", newline) + newline * 2
    event = only_event(format_json_as_sse(pretty, 5))
    assert (json.loads(event.data), event.id) == (status("COMPLETED"), "5")


@given(st.text(st.sampled_from('a\n\r\x85\u2028\u2029:"\\ é\0')))
def test_no_text_can_add_a_line(text):
    serialized = json.dumps({"result": text}, ensure_ascii=False)
    for frame in format_response_as_sse({"result": text}, 1), format_json_as_sse(serialized, 1):
        data, id_line, blank = frame.splitlines()
        assert (json.loads(data.removeprefix("data: ")), id_line, blank) == (
            {"result": text},
            "id: 1",
            "",
        )


@pytest.mark.parametrize("event_id", ["a\ndata: x", "a\r", "a\0", None, 1.5, True])
def test_an_id_that_would_not_survive_is_refused(event_id):
    with pytest.raises(InvalidField):
        format_json_as_sse("{}", event_id)


@pytest.mark.parametrize(
    "response", [{"result": object()}, types.JSONRPCSuccessResponse(id=1, result=object())]
)
def test_a_response_that_cannot_become_json_is_refused(response):
    with pytest.raises(InvalidPayload):
        format_response_as_sse(response, 1)


def test_serialized_json_is_text_or_utf8_and_is_kept_as_it_is():
    for serialized in '{"a": "é"}', '{"a": "é"}'.encode():
        assert format_json_as_sse(serialized, 0) == 'data: {"a": "é"}\nid: 0\n\n'
    for other in {"a": 1}, b"\xff":
        with pytest.raises(InvalidPayload):
            format_json_as_sse(other, 0)
