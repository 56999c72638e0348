import json
import re
import subprocess
import sys
import tracemalloc

import pytest

from tests.cli.reading import COMMAND, DONE, agent, call, chat, on_terminal, read
from tests.formats.test_answers import AG_UI, AI_SDK
from tests.llm.streams import body
from tests.support.environment import shared, shared_names
from tests.support.models import FRAMES, TEXT, WORDS, chat_frames

MODES = [[], ["--json"], ["--events"]]
TOOLS = chat(
    {"reasoning_content": "Look it up."},
    {"content": "One moment."},
    call(0, '{"city":', "weather"),
    call(1, "{}", "time"),
    call(0, '"Oslo"}'),
    finish="tool_calls",
)
DRIVING = "a\x1b[2J\x1b]0;title\x07\x9b1m\x08\x7f\rb"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "answer.sse").write_bytes(content)
        return tmp_path / "answer.sse"

    return save


def one_line(result):
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("path", FRAMES)
@pytest.mark.parametrize(
    "variant",
    [
        lambda stream: stream,
        lambda stream: b"\xef\xbb\xbf" + stream.replace(b"\n", b"\r\n"),
        lambda stream: b"\n: hello\n\nevent: ping\ndata: ping\n\n" + stream.rstrip(),
    ],
)
def test_it_prints_the_answer(saved, path, variant):
    result = read(saved(variant(b"".join(FRAMES[path](WORDS)))))
    assert (result.exit_code, result.stdout, result.stderr) == (0, TEXT + "\n", "")


def test_json_is_the_final_message(saved):
    message = json.loads(read(saved(TOOLS), "--json").stdout)
    assert (message["text"], message["reasoning"]) == ("One moment.", "Look it up.")
    assert [call["arguments"] for call in message["tool_calls"]] == ['{"city":"Oslo"}', "{}"]
    assert (message["metadata"]["stop_reason"], message["ending"]) == ("tool_use", "complete")


def test_events_lists_any_event_stream(saved):
    result = read(saved(b"id: 1\nevent: tick\ndata: a\ndata: b\n\n: hi\n\ndata: c"), "--events")
    assert result.exit_code == 0
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"id": "1", "event": "tick", "data": "a\nb"},
        {"id": None, "event": None, "data": "c"},
    ]


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        (b'data: {"n": 2', "inside an event"),
        (b"id: 2\nda", "inside an event"),
        (b"event: error\ndata: no more\n\n", "no more"),
        (b"data: \xff\n\n", "UTF-8"),
    ],
)
def test_events_reports_a_bad_ending_of_any_stream(saved, ending, complaint):
    result = read(saved(b'data: {"n": 1}\n\n' + ending), "--events")
    assert complaint in one_line(result)
    assert json.loads(result.stdout.splitlines()[0])["data"] == '{"n": 1}'
    assert '2"' not in result.stdout


def test_a_pipe_gets_the_text_and_whole_calls(saved):
    assert read(saved(TOOLS)).stdout == 'One moment.\nweather({"city":"Oslo"})\ntime({})\n'


def test_a_terminal_sets_reasoning_and_calls_apart(saved):
    output = on_terminal(saved(TOOLS))
    assert (
        "\x1b[2mReasoning: Look it up.\x1b[0m\n\nOne moment.\n\n\x1b[36mCall 1: weather" in output
    )
    assert "midstream: complete, stop reason tool_use" in output
    assert on_terminal(saved(TOOLS), NO_COLOR="1") == re.sub(r"\x1b\[\d+m", "", output)


def test_no_choice_is_left_out(saved):
    path = saved(chat({"content": "b"}, index=1) + chat({"content": "a"}) + DONE)
    assert read(path).stdout == "a\nChoice 2: b\n"
    assert json.loads(read(path, "--json").stdout)["other_choices"][0]["text"] == "b"


@pytest.mark.parametrize("mode", MODES)
def test_control_characters_do_not_reach_the_terminal(saved, mode):
    deltas = [{name: DRIVING} for name in ("reasoning_content", "content", "refusal")]
    error = f"event: error\ndata: {json.dumps({'error': {'message': DRIVING}})}\n\n".encode()
    path = saved(chat(*deltas, call(0, DRIVING, DRIVING)) + error)
    for output in on_terminal(path, *mode, NO_COLOR="1"), read(path, *mode).output:
        assert "title" in output
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", output)


def test_json_keeps_the_exact_text(saved):
    assert json.loads(read(saved(chat({"content": DRIVING})), "--json").stdout)["text"] == DRIVING


def test_a_line_end_split_between_reads_is_kept(saved, monkeypatch):
    monkeypatch.setattr("midstream.cli._sources.CHUNK_BYTES", 7)
    path = saved(chat({"content": "a\r"}, {"content": "\nb\r"}))
    assert read(path).stdout_bytes == b"a\r\nb\\x0d\n"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        (b"", "truncated"),
        (b'data: {"choices": [{"del', "truncated"),
        (b"data: {oops}\n\n", "not JSON"),
        (b'data: {"error": {"message": "over\\nloaded"}}\n\n', "failed: over loaded"),
    ],
)
def test_a_bad_ending_keeps_what_came_before(saved, mode, ending, complaint):
    result = read(saved(b"".join(chat_frames(WORDS)[:3]) + ending), *mode)
    assert complaint in one_line(result)
    assert "Rivers " in result.stdout
    assert "run " in result.stdout


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "content", [b"", b"Dear diary,\n\nnothing.\n", b'{"a": 1}', bytes(range(256)), b": end\n"]
)
def test_what_is_no_stream_is_one_line(saved, mode, content):
    result = read(saved(content), *mode)
    assert re.match("midstream: not .* event stream: ", one_line(result))
    assert result.stdout == ""


@pytest.mark.parametrize("mode", MODES)
def test_what_cannot_be_opened_is_one_line(tmp_path, mode):
    assert "nowhere.sse: No such file" in one_line(read(tmp_path / "nowhere.sse", *mode))
    assert "Is a directory" in one_line(read(tmp_path, *mode))


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["-", "--json", "--events"],
        ["-", "-d", "{}"],
        ["http://127.0.0.1/", "-H", "secret"],
        ["http://127.0.0.1/", "-H", "A: secret\r\nB: c"],
        ["http://127.0.0.1/", "-d", "@no-such-file"],
    ],
)
def test_wrong_usage_exits_2(arguments):
    result = read(*arguments)
    assert result.exit_code == 2
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        (agent(("a", "1", False), ("a", "2", True), ("b", "3", False)), "123"),
        (agent(("a", "draft", False), ("a", "final", False)), "final"),
        (agent(("a", "1", False), ("b", "3", False), ("a", "2", True)), "123"),
        (agent(state="INPUT_REQUIRED", words="Which city?"), "Which city?"),
    ],
    ids=["appended", "replaced", "interleaved", "a question"],
)
def test_an_agents_file_gives_its_final_text(saved, stream, text):
    result = read(saved(stream))
    assert (result.exit_code, result.stdout) == (0, text + "\n")
    assert json.loads(read(saved(stream), "--json").stdout)["text"] == text


@pytest.mark.parametrize(("second", "output"), [("ab", b"ab\n"), ("x", b"a\nx\n")])
def test_a_live_agent_that_replaces_its_text_ends_with_the_final_one(second, output):
    stream = agent(("a", "a", False), ("a", second, False))
    assert subprocess.run([*COMMAND, "-"], input=stream, capture_output=True).stdout == output


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_task_is_a_failure(saved, mode):
    result = read(saved(agent(state="FAILED", words="No such city")), *mode)
    assert "the task ended as failed: No such city" in one_line(result)


@pytest.mark.parametrize("folder", ["chat", "responses", "anthropic", "gemini", "a2a"])
def test_every_recording_gives_its_text_and_status(folder):
    for name in shared_names(f"recordings/{folder}/*.sse"):
        path = shared(name)
        expected = json.loads(path.with_suffix(".json").read_bytes())
        failed = bool(expected["error"]) or expected.get("ending") == "truncated"
        text, message, events = (read(path, *mode) for mode in MODES)
        assert {text.exit_code, message.exit_code, events.exit_code} == {int(failed)}, name
        assert text.stdout.startswith(expected["text"]), name
        assert json.loads(message.stdout)["text"] == expected["text"], name


@pytest.mark.parametrize("name", shared_names("reported/*.sse"))
def test_every_reported_stream_gives_its_result_or_names_the_cause(name, monkeypatch):
    path = shared(name)
    expected = json.loads((path.parent / "expected.json").read_bytes())[path.name]
    result = read(path, "--json")
    monkeypatch.setattr("midstream.cli._sources.CHUNK_BYTES", 3)
    assert read(path, "--json").output == result.output
    if (words := expected.pop("or_error_says", None)) and words in result.stderr:
        assert result.exit_code == 1
        return
    message = json.loads(result.stdout)
    if "tool_calls" in expected:
        assert all(call["done"] for call in message["tool_calls"])
        message["tool_calls"] = [
            {"name": call["name"], "arguments": json.loads(call["arguments"])}
            for call in message["tool_calls"]
        ]
    assert {member: message[member] for member in expected} == expected
    assert result.exit_code == (expected["ending"] != "complete")


@pytest.mark.parametrize("run", [AI_SDK, AG_UI], ids=["AI SDK", "AG-UI"])
def test_it_reads_the_formats_for_user_interfaces(saved, run):
    result = read(saved(body(*run)))
    assert (result.exit_code, result.stdout) == (0, 'Hi!\nlook({"a":1})\n')
    assert "truncated" in one_line(read(saved(body(*run[:-1]))))


def test_a_terminal_shows_repaired_arguments_and_hosted_calls(saved):
    custom = {"tool_calls": [{"index": 1, "custom": {"name": "sh", "input": "ls"}}]}
    stream = chat(call(0, "{}", "f"), call(0, '{"a":1}'), custom, finish="tool_calls")
    output = on_terminal(saved(stream), NO_COLOR="1")
    assert 'Hosted call: sh ls\n\nCall 1, in the end: f {"a":1}\n' in output


def test_it_does_not_wait_for_a_pipe_that_stays_open():
    with subprocess.Popen([*COMMAND, "-"], stdin=-1, stdout=-1) as process:
        process.stdin.write(chat({"content": "a"}) + DONE)
        process.stdin.flush()
        assert (process.wait(30), process.stdout.read()) == (0, b"a\n")


def test_memory_follows_the_answer_and_not_the_file(saved):
    padded = chat({"content": "x", "role": "assistant"}, finish=None).replace(
        b"}\n", b"}" + b" " * 5000 + b"\n"
    )
    path = saved(padded * 2000 + chat() + DONE)
    read(path)
    tracemalloc.start()
    result = read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.stdout == "x" * 2000 + "\n"
    assert peak < path.stat().st_size / 10


def test_a_closed_pipe_ends_it_quietly(saved):
    path = saved(b"".join(chat_frames(["word " * 100] * 2000)))
    with subprocess.Popen([*COMMAND, path], stdout=-1, stderr=-1) as process:
        assert process.stdout.read(4) == b"word"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "midstream", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "read" in result.stdout
    assert "click" in imported
    assert not imported & {"httpx2", "msgspec", "asyncio", "uvicorn", "aiohttp", "rich"}


@pytest.mark.parametrize("module", ["click", "httpx2"])
def test_a_missing_extra_is_one_line(module):
    code = f"import sys; sys.modules[{module!r}] = None; from midstream.cli import main; main()"
    command = [sys.executable, "-c", code, "read", "http://127.0.0.1/"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(
        rf"midstream: {module} is not installed: .*midstream\[\w+]\n", result.stderr
    )


def test_a_closed_standard_output_is_one_line():
    result = subprocess.run(
        ["sh", "-c", '"$@" >&-', "sh", *COMMAND, "-"], input=chat(), stderr=subprocess.PIPE
    )
    assert (result.returncode, result.stderr) == (1, b"midstream: standard output is closed\n")
