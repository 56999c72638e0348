"""A real nginx on loopback, in one process that writes only to its own directory."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.environment import program
from tests.support.servers import free_port, running

CONFIG = """
{main}
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections {connections}; }}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        {server}
    }}
}}
"""


@contextmanager
def running_nginx(directory, server, *, main="", connections=512):
    """Yields the port and the process. `server` and `main` are directives for those contexts."""
    port = free_port()
    config = Path(directory, "nginx.conf")
    config.write_text(CONFIG.format(main=main, connections=connections, port=port, server=server))
    with running(
        [program("nginx"), "-p", directory, "-c", config, "-e", "stderr"], port
    ) as process:
        yield port, process
