"""Real PostgreSQL servers and PgBouncers on loopback."""

import atexit
import functools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.environment import program
from tests.support.servers import free_port, running, start_on_a_free_port
from tests.support.waiting import wait_until

# Neither program runs as root. Their files cannot be under pytest's folder, which is root's alone.
_AS_USER = {"user": "nobody", "extra_groups": [], "cwd": "/"} if os.geteuid() == 0 else {}


def _program(name):
    """Debian keeps the server's programs off the PATH, in a folder for each version."""
    found = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    return max(found, key=lambda path: float(path.parts[-3]), default=None) or program(name)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **_AS_USER)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _new_directory(on_disk=False):
    """In memory where there is room: a disk takes seconds to remove a server's many files."""
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 * 1024**3
    parent = "/dev/shm" if roomy and not on_disk else None
    directory = Path(tempfile.mkdtemp(prefix="midstream-postgres-", dir=parent))
    if _AS_USER:
        shutil.chown(directory, _AS_USER["user"])
    return directory


@functools.cache
def _empty_cluster():
    initdb, directory = _program("initdb"), _new_directory()
    atexit.register(shutil.rmtree, directory)
    options = ["--no-sync", "--auth=trust", "--encoding=UTF8", "--locale=C"]
    _run(initdb, "--username=postgres", *options, directory / "data")
    # Only the superuser is trusted, so that the tests' other users need their passwords.
    (directory / "data/pg_hba.conf").write_text(
        "local all postgres trust\n"
        "host all,replication postgres 127.0.0.1/32 trust\n"
        "host all all 127.0.0.1/32 scram-sha-256\n"
    )
    return directory / "data"


class PostgresServer:
    """A server with files of its own and these settings, for use in a `with` block.

    Its files are on a disk and synced only with `fsync="on"`, which a benchmark or a long run
    needs. `stop` and `crash` end it, and `start` brings it back on the same port with its data.
    """

    def __init__(self, standby_of=None, **settings):
        self.settings = {
            "fsync": "off",
            "max_connections": 200,
            "shared_buffers": "64MB",
        } | settings
        self.port = free_port()
        self.process = None
        self._primary = standby_of

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        template = _empty_cluster()
        self.directory = _new_directory(on_disk=self.settings["fsync"] == "on")
        self.data = self.directory / "data"
        if self._primary is None:
            _run("cp", "-a", template, self.data)
        else:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            _run(_program("pg_basebackup"), "-d", self._primary.url, "-D", self.data, *options)
        return start_on_a_free_port(self)

    def __exit__(self, *exc_info):
        self.crash()
        shutil.rmtree(self.directory)

    @property
    def log(self):
        return (self.directory / "postgres.log").read_text()

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port} | self.settings
        command = [_program("postgres"), "-D", self.data, "-k", self.directory]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with (self.directory / "postgres.log").open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, **_AS_USER)
        wait_until(lambda: self.process.poll() is not None or "ready to accept" in self.log, 60)
        if self.process.poll() is not None:
            raise ChildProcessError(f"postgres did not start:\n{self.log}")
        return self

    def stop(self):
        """Shuts it down in good order."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)

    def crash(self):
        """Ends it at once: it writes nothing more, and must recover when it starts."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def restart(self):
        self.stop()
        self.start()

    def restart_with_tls(self):
        """Gives it a certificate for 127.0.0.1, whose path it returns."""
        key, certificate = self.data / "server.key", self.data / "server.crt"
        command = [program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec"]
        command += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", "/CN=test"]
        _run(
            *command, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate
        )
        self.settings["ssl"] = "on"
        self.restart()
        return certificate

    def promote(self):
        assert self.sql("SELECT pg_promote()") == "t"

    @contextmanager
    def paused(self):
        """Freezes all its processes: connections stay open, and nothing answers."""
        pid = self.process.pid
        os.kill(pid, signal.SIGSTOP)
        children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()

        def send(number):
            for each in (*map(int, children), pid):
                with suppress(ProcessLookupError):
                    os.kill(each, number)

        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)

    def kill_connections(self):
        """Ends every client's connection, and returns how many there were."""
        return int(
            self.sql(
                "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity "
                "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
        )

    def sql(self, query, through=None):
        """What psql prints for `query`, without headings. `through` is a pooler's URL."""
        return _run(_program("psql"), "-XAtq", "-d", through or self.url, "-c", query)


@contextmanager
def pgbouncer(server, pool_size=3):
    """Runs PgBouncer in transaction mode in front of `server`, and yields its URL."""
    path, directory, port = program("pgbouncer"), _new_directory(), free_port()
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
        # Each transaction gets another connection than the last, where there is one.
        "server_round_robin = 1\nserver_login_retry = 1\n"
    )
    try:
        with running([path, "-q", directory / "pgbouncer.ini"], port, **_AS_USER):
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
    finally:
        shutil.rmtree(directory)
