"""Real Redis servers on loopback."""

import asyncio
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import combinations
from pathlib import Path

from tests.support.environment import program
from tests.support.servers import free_port, start_on_a_free_port
from tests.support.waiting import wait_until


class RedisServer:
    """A redis-server with its files in `directory`, for use in a `with` block.

    It keeps nothing across a restart unless `extra_args` say so, as `*RedisServer.DURABLE` do.
    `stop` and `kill` end it, and `start` brings it back on the same port.
    """

    DURABLE = ("--appendonly", "yes", "--appendfsync", "always")

    def __init__(self, directory, *extra_args, sentinel=None):
        """With `sentinel`, the lines of its configuration, it is a sentinel instead."""
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._mode, self._ready = ["--save", ""], "Ready to accept"
        if sentinel is not None:
            configuration = self.directory / "sentinel.conf"
            configuration.write_text("\n".join(sentinel))
            self._mode, self._ready = [str(configuration), "--sentinel"], "+monitor"
        self.extra_args = [str(arg) for arg in extra_args]
        self.port = free_port()
        self.process = None

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        return start_on_a_free_port(self)

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        log = self.directory / "redis.log"
        command = [program("redis-server"), *self._mode, "--bind", "127.0.0.1"]
        command += ["--port", str(self.port), "--dir", str(self.directory), *self.extra_args]
        with log.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        wait_until(lambda: self.process.poll() is not None or self._ready in log.read_text())
        if self.process.poll() is not None:
            raise ChildProcessError(f"redis-server did not start:\n{log.read_text()}")
        return self

    def stop(self):
        """Shuts it down in good order."""
        self.process.terminate()
        self.process.wait(20)

    def kill(self):
        self.process.kill()
        self.process.wait(20)

    @contextmanager
    def paused(self):
        """Freezes the process: connections stay open, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def client(self, **options):
        """A plain blocking client, to look at the server or to change it."""
        import redis

        return redis.Redis("127.0.0.1", self.port, **options)

    def command(self, *args):
        """The raw reply to one command."""
        with self.client(protocol=2, retry=None) as client:
            client.response_callbacks.clear()
            return client.execute_command(*args)


class Certificate:
    """A self-signed certificate for these names, such as "DNS:localhost" or "IP:127.0.0.1"."""

    def __init__(self, directory, *names):
        self.path, self._key = directory / "certificate.pem", directory / "key.pem"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=t"
        request += f" -addext subjectAltName={','.join(names)} -keyout {self._key} -out {self.path}"
        directory.mkdir(exist_ok=True)
        subprocess.run([program("openssl"), *request.split()], check=True, capture_output=True)

    def options(self, port):
        """What makes a server use it on this port."""
        files = ["--tls-cert-file", self.path, "--tls-key-file", self._key]
        trust = ["--tls-ca-cert-file", self.path, "--tls-auth-clients", "no"]
        return ["--tls-port", port, *files, *trust]


class RedisCluster:
    """Three primaries that share the slots, for use in a `with` block."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.nodes = []
        self._bus_ports = []
        self._running = ExitStack()

    @property
    def url(self):
        return self.nodes[0].url.replace("redis:", "redis+cluster:")

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            for first, last in (0, 5460), (5461, 10922), (10923, 16383):
                node = self.add_node()
                node.command("CLUSTER", "SET-CONFIG-EPOCH", len(self.nodes))
                node.command("CLUSTER", "ADDSLOTSRANGE", first, last)
            self.meet()
            on_failure.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._running.close()

    def add_node(self):
        """Starts a node without slots, which has yet to `meet` the others."""
        self._bus_ports.append(free_port())
        options = ["--cluster-enabled", "yes", "--cluster-port", self._bus_ports[-1]]
        options += ["--cluster-require-full-coverage", "no", "--repl-diskless-sync-delay", 0]
        node = RedisServer(self.directory / str(len(self.nodes)), *options)
        self.nodes.append(self._running.enter_context(node))
        return node

    def meet(self):
        for (node, _), (other, bus) in combinations(
            zip(self.nodes, self._bus_ports, strict=True), 2
        ):
            node.command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        for node in self.nodes:
            wait_until(lambda node=node: self._is_ready(node))

    def _is_ready(self, node):
        info, known = node.command("CLUSTER", "INFO"), node.command("CLUSTER", "NODES")
        whole = b"cluster_state:ok" in info and b"cluster_slots_ok:16384" in info
        return whole and b"handshake" not in known and len(known.splitlines()) == len(self.nodes)


class LossyProxy:
    """Passes connections on to a Redis server, and can lose its answers. Use `async with`.

    While `lose` is above 0, the answer to a request that holds `marker` is replaced by a closed
    connection. `freeze` makes the connections that are open swallow everything from then on.
    """

    def __init__(self, server, marker=b"data: "):
        self.port = server.port
        self.marker = marker
        self.lose = 0
        self._generation = 0
        self._handlers = set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc_info):
        self._listener.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers)

    def freeze(self):
        self._generation += 1

    async def _serve(self, from_client, to_client):
        self._handlers.add(asyncio.current_task())
        generation, marked = self._generation, False

        async def requests():
            nonlocal marked
            with closing(to_server):
                while data := await from_client.read(65536):
                    marked = self.marker in data
                    if generation == self._generation:
                        to_server.write(data)

        async def answers():
            with closing(to_client):
                while data := await from_server.read(65536):
                    if marked and self.lose and not data.startswith(b"-NOSCRIPT"):
                        self.lose -= 1
                        return
                    if generation == self._generation:
                        to_client.write(data)

        with closing(to_client), suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(requests(), answers(), return_exceptions=True)
