"""What the command line uses of the server, besides its settings. It needs the `cli` extra."""

from midstream.server._guard import host_of
from midstream.server._replay import SAMPLE, SAMPLE_RATE, load_recording
from midstream.server._run import serve
from midstream.server._upstream import Upstream

__all__ = ["SAMPLE", "SAMPLE_RATE", "Upstream", "host_of", "load_recording", "serve"]
