"""The HTTP client reads a reply however a proxy frames it."""

import http.client
import threading
from contextlib import closing, contextmanager
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest
from servers import HTTP, PATIENCE

from td3_serve import Client, PolicyError
from td3_serve.server import Server


def chunked(body, size, extension=b"", trailers=b""):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    chunks = b"".join(b"%X%s\r\n%s\r\n" % (len(piece), extension, piece) for piece in pieces)
    return b"Transfer-Encoding: Chunked\r\n\r\n%s0\r\n%s\r\n" % (chunks, trailers)


def sized(body):
    return b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


OK = b"HTTP/1.1 200 OK\r\n"
# The start of a reply, what becomes of its body, and whether the connection then ends.
FRAMINGS = {
    "one chunk": (OK, lambda body: chunked(body, len(body)), False),
    "tiny chunks": (OK, lambda body: chunked(body, 11), False),
    "trailers": (OK, lambda body: chunked(body, 250, b";a=b", b"X-Sum: 1\r\nY: 2\r\n"), False),
    "interim reply": (b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + OK, sized, False),
    "closed after each": (OK + b"Connection: close\r\n", sized, True),
    "ended by closing": (b"HTTP/1.0 200 OK\r\n", lambda body: b"\r\n" + body, True),
}


@pytest.fixture(scope="module")
def upstream(summers):
    with Server(summers[1], HTTP) as server:
        yield server.urls[0].removeprefix("http://")


@contextmanager
def proxy(upstream, start, frame, closes):
    class Handler(StreamRequestHandler):
        def handle(self):
            while line := self.rfile.readline():
                headers = http.client.parse_headers(self.rfile)
                body = self.rfile.read(int(headers.get("Content-Length", 0)))
                with closing(http.client.HTTPConnection(upstream, timeout=PATIENCE)) as onward:
                    onward.request(*line.decode().split()[:2], body, dict(headers))
                    response = onward.getresponse()
                    name = "Inference-Header-Content-Length"
                    kept = f"{name}: {length}\r\n" if (length := response.getheader(name)) else ""
                    self.wfile.write(start + kept.encode() + frame(response.read()))
                if closes:
                    return

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_proxys_reply_is_read(upstream, framing):
    with proxy(upstream, *FRAMINGS[framing]) as url, Client(url, PATIENCE) as client:
        for total in range(1, 4):
            assert client.step([1, 0, -1]).tolist() == [total, 0, -total]
        client.send([1, 0, -1])
        assert client.collect().tolist() == [4, 0, -4]


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        (b"Transfer-Encoding: chunked\r\n\r\n-5\r\n", "does not begin with its size"),
        (b"Transfer-Encoding: chunked\r\n\r\nffffffffff\r\n", "cannot have 1099511627775 bytes"),
        (b"Transfer-Encoding: chunked\r\n\r\n1\r\nabc\r\n", "longer than it says"),
        (b"Transfer-Encoding: chunked\r\n\r\n9\r\nabc", "connection was closed"),
        (b"Transfer-Encoding: gzip, chunked\r\n\r\n", "transfer encoding 'gzip, chunked'"),
        (b"Content-Length: -1\r\n\r\n", "content-length is '-1'"),
    ],
    ids=range(6),
)
def test_a_reply_that_is_framed_wrongly_is_explained(upstream, rest, words):
    with proxy(upstream, OK, lambda _: rest, True) as url, pytest.raises(PolicyError, match=words):
        Client(url)
