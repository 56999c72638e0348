"""Running `midstream read`, in this process and as a program on a terminal."""

import os
import pty
import subprocess
import sys
import tty
from contextlib import suppress

from click.testing import CliRunner

from midstream.cli._main import cli
from tests.support.models import frame

COMMAND = [sys.executable, "-m", "midstream", "read"]
DONE = b"data: [DONE]\n\n"


def read(*arguments):
    return CliRunner().invoke(cli, ["read", *map(str, arguments)], catch_exceptions=False)


def on_terminal(*arguments, **environment):
    """All that the command writes to a terminal, which must fit its buffer."""
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1"} | environment
    subprocess.run([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    output = b""
    with open(ours, "rb", 0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            output += chunk
    return output.decode()


def chat(*deltas, finish="stop", index=0):
    choices = [{"index": index, "delta": delta} for delta in deltas]
    choices.append({"index": index, "delta": {}, "finish_reason": finish})
    return b"".join(frame({"id": "c", "choices": [choice]}) for choice in choices)


def call(index, arguments, name=None):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"tool_calls": [{"index": index, "function": function}]}


def agent(*updates, state="COMPLETED", words=None):
    """An A2A stream of `(artifact id, text, append)` updates."""
    status = {"state": f"TASK_STATE_{state}"}
    if words:
        status["message"] = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": words}]}
    results = [{"task": {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}}]
    for name, text, append in updates:
        artifact = {"artifactId": name, "parts": [{"text": text}]}
        results.append({"artifactUpdate": {"taskId": "t", "artifact": artifact, "append": append}})
    results.append({"statusUpdate": {"taskId": "t", "status": status}})
    return b"".join(frame({"jsonrpc": "2.0", "id": 1, "result": result}) for result in results)
