import subprocess
import sys

from tests.support.environment import ROOT
from tests.support.servers import free_port, running


def test_the_example_client_reads_and_replays_the_example_agent():
    port = free_port()
    with running([sys.executable, ROOT / "examples/a2a_agent.py", port], port):
        client = [sys.executable, ROOT / "examples/a2a_client.py", f"http://127.0.0.1:{port}"]
        output = subprocess.run(client, capture_output=True, text=True, check=True).stdout
    assert output == "live: 1 2 3 4 5 6 7 8 9 10 \nreplay: 6 7 8 9 10 \n"
