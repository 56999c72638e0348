"""Node 22 or later, with the packages of tests/node/package.json.

A script may lie in any folder. It imports those packages by name, and the browser client as
`midstream-client`.
"""

import gzip
import json
import os
import subprocess
from functools import cache

from tests.support.environment import ROOT, program, unavailable

CLIENT = ROOT / "src/midstream/client/browser/client.js"
PACKAGES = ROOT / "tests/node/node_modules"
OLDEST_NODE = 22


@cache
def node():
    """The path of Node, once it is known to be recent enough and to have the packages."""
    executable = program("node")
    version = subprocess.check_output([executable, "--version"], text=True).strip()
    if int(version.lstrip("v").partition(".")[0]) < OLDEST_NODE:
        unavailable(f"Node {OLDEST_NODE} or later is needed, and this is {version}")
    if not PACKAGES.exists():
        unavailable("the npm packages are not installed: run `make node`")
    return executable


def node_command(script, *arguments):
    """The command line that runs a script."""
    return [
        node(),
        "--import",
        str(ROOT / "tests/node/resolve.js"),
        *map(str, (script, *arguments)),
    ]


def run_script(script, *arguments, timeout=90):
    """Runs a script to its end, and returns the JSON that it printed."""
    return json.loads(_output(node_command(script, *arguments), timeout=timeout))


def bundle(script):
    """The text of one ES module for a page: a script, which may be JSX, and all it imports."""
    options = ["--bundle", "--format=esm", "--jsx=automatic", f"--alias:midstream-client={CLIENT}"]
    node()
    command = [PACKAGES / ".bin/esbuild", script, *options]
    return _output(command, env=os.environ | {"NODE_PATH": str(PACKAGES)})


def client_size(minify):
    """The bytes of the browser client when gzipped."""
    node()
    command = [PACKAGES / ".bin/esbuild", CLIENT, "--bundle", "--minify", "--format=esm"]
    return len(gzip.compress(_output(command).encode() if minify else CLIENT.read_bytes()))


def _output(command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
