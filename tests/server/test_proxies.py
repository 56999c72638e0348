"""Reaching an upstream over TLS, and through the proxy that the environment names."""

import select
import socket
import ssl
import subprocess
import threading
from base64 import b64encode
from types import SimpleNamespace

import pytest

from midstream.server._upstream import Upstream
from midstream.server.settings import CannotServe
from tests.server.scripted import Asking, Scripted, refusing_port
from tests.server.streams import error_of, outcome
from tests.support.environment import program
from tests.support.models import CALLERS, TEXT, MockModel
from tests.support.serve import Serve
from tests.support.servers import serving

CREDENTIALS = "Basic " + b64encode(b"me:hidden@").decode()


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A model behind TLS, and the variable that makes its certificate trusted."""
    key, certificate = (tmp_path_factory.mktemp("tls") / name for name in ("key", "certificate"))
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    with serving(MockModel(), ssl_keyfile=key, ssl_certfile=certificate) as url:
        port = int(url.rpartition(":")[2])
        trust = {"SSL_CERT_FILE": str(certificate)}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        url = url.replace("http:", "https:")
        yield SimpleNamespace(url=url, port=port, trust=trust, context=context)


def signed_in(proxy):
    return proxy.url.replace("//", "//me:hidden%40@")


def tunnel(call, port):
    """Answers a CONNECT as a proxy does, and copies both ways in the background."""

    def copy():
        with socket.create_connection(("127.0.0.1", port)) as far:
            call.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            other = {far: call.connection, call.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    threading.Thread(target=copy, daemon=True).start()


def test_an_https_upstream_is_verified(secure):
    with Serve("--upstream", secure.url) as server:
        assert b"certificate is not trusted" in Asking(server).body()
    with Serve("--upstream", secure.url, env=secure.trust) as server:
        assert CALLERS[0].text(CALLERS[0].call(server.url)) == TEXT


def test_nothing_is_lost_when_an_https_upstream_closes_ahead_of_the_relay(secure):
    sent = [f"{number:0200}" for number in range(3000)]
    with (
        Scripted(secure.context) as upstream,
        Serve("--upstream", upstream.url, env=secure.trust) as server,
    ):
        for _ in range(3):
            asking = Asking(server)
            upstream.call().stream(*(f"data: {each}\n\n".encode() for each in sent)).end()
            assert outcome(asking.body()) == (sent, None)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_https_upstream_is_reached_through_a_tunnel(secure, scheme):
    proxy = Scripted(secure.context if scheme == "https" else None)
    env = {"HTTPS_PROXY": signed_in(proxy), **secure.trust}
    with proxy, Serve("--upstream", secure.url, env=env) as server:
        refused = Asking(server)
        proxy.call().answer(b"private words", status=407)
        assert error_of(refused) == (502, "upstream_unreachable")
        assert b"the proxy answered 407" in refused.body()

        asking = Asking(server, "/v1/chat/completions", "Authorization: Bearer k", method="POST")
        call = proxy.call()
        tunnel(call, secure.port)
        assert outcome(asking.body())[0][-1] == "[DONE]"
        assert call.requestline == f"CONNECT 127.0.0.1:{secure.port} HTTP/1.1"
        assert dict(call.headers) == {"host": call.target, "proxy-authorization": CREDENTIALS}
        assert proxy.url in server.output
        assert "hidden" not in server.output + server.log


def test_an_http_upstream_is_named_to_the_proxy():
    with Scripted() as proxy, refusing_port() as port:
        url = f"http://127.0.0.1:{port}"
        with Serve("--upstream", url, env={"http_proxy": signed_in(proxy)}) as server:
            asking = Asking(server, "/v1?a=1")
            call = proxy.call().stream(b"data: 1\n\n")
            call.end()
            assert outcome(asking.body()) == (["1"], None)
    assert (call.target, call.headers["proxy-authorization"]) == (f"{url}/v1?a=1", CREDENTIALS)


@pytest.mark.parametrize(
    ("url", "excepted", "expected"),
    [
        ("https://llm.a.test", "", "http://secure.test:3128"),
        ("http://llm.a.test", "b.test", "https://plain.test"),
        ("https://llm.a.test", "b.test, .A.test", None),
        ("https://llm.a.test:8443", "llm.a.test:8443", None),
        ("http://[::1]:8000", "::1", None),
        ("https://llm.a.test", "*", None),
    ],
)
def test_the_variables_choose_the_proxy(monkeypatch, url, excepted, expected):
    monkeypatch.setattr("os.environ", {"NO_PROXY": excepted})
    monkeypatch.setenv("HTTPS_PROXY", "secure.test:3128")
    monkeypatch.setenv("HTTP_PROXY", "https://plain.test/")
    proxy = Upstream(url).proxy
    assert (proxy and str(proxy.origin)) == expected


def test_a_proxy_that_speaks_no_http_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr("os.environ", {"HTTPS_PROXY": "socks5://me:hidden@proxy.test"})
    with pytest.raises(CannotServe, match=r"^HTTPS_PROXY must be a URL such as http://proxy:3128$"):
        Upstream("https://llm.a.test")
