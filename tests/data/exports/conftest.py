import io
import json
import socket
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from hrn.data import network
from hrn.data.exports import adapt, read_export
from hrn.data.sheets.reading import read_sheet


@pytest.fixture
def write():
    """Write a file from its lines, or from a value as JSON."""

    def write(name, *content):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content[0]) if path.suffix == ".json" else "\n".join(content) + "\n"
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def read():
    return lambda name: read_export(Path(name)) or adapt(read_sheet(Path(name)), Path(name))


@pytest.fixture
def rows():
    """An export's rows, each as its cells with bars between them."""

    def show(export, *columns):
        table = export.table[list(columns) or ["image", *export.levels]]
        return ["|".join(row).rstrip("|") for row in table.to_numpy()]

    return show


@pytest.fixture
def package(write):
    """Write a Camtrap DP package of six frames, a minute apart, from two cameras."""

    def write_package(*observations, **descriptor):
        write(
            "dp/media.csv",
            "mediaID,deploymentID,timestamp,filePath,fileMediatype",
            *(f"m{n},d{n // 4},2024-05-01T12:0{n}:00+02:00,f/{n}.jpg,image/jpeg" for n in range(6)),
        )
        write("dp/deployments.csv", "deploymentID,latitude,longitude", "d0,51,-4.5", "d1,52,4")
        write("dp/observations.csv", *observations)
        names = ("deployments", "media", "observations")
        resources = [{"name": name, "path": f"{name}.csv", "hash": "0"} for name in names]
        return write("dp/datapackage.json", {"resources": resources, **descriptor})

    return write_package


@pytest.fixture
def jpeg(picture):
    def encode(seed, format="JPEG"):
        picture(seed).save(content := io.BytesIO(), format)
        return content.getvalue()

    return encode


class Site(ThreadingHTTPServer):
    """A server on loopback. `pages` holds bytes, or (status, headers, body), or a list of these
    to send in turn, or a function that returns one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Page)
        self.pages, self.hits = {}, Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits[self.path] += 1
        page = self.server.pages.get(self.path, (404, {}, b""))
        if isinstance(page, list):
            page = page[min(self.server.hits[self.path], len(page)) - 1]
        page = page() if callable(page) else page
        status, headers, body = (200, {}, page) if isinstance(page, bytes) else page
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def names():
    """What host names resolve to. A list gives another address each time."""
    return {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1"}


@pytest.fixture
def site(monkeypatch, names):
    """A running `Site`, which is all that a test can connect to. No name server is asked."""
    connect = socket.socket.connect

    def resolve(host, port, *arguments, **keywords):
        if not (found := names.get(host)):
            raise socket.gaierror("unknown name")
        address = found.pop(0) if isinstance(found, list) else found
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0))]

    def connect_to_site(self, address):
        assert address == server.server_address
        connect(self, address)

    with Site() as server:
        for scheme in ("http", "https", "all", "no"):
            monkeypatch.delenv(f"{scheme}_proxy", raising=False)
            monkeypatch.delenv(f"{scheme.upper()}_PROXY", raising=False)
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(socket.socket, "connect", connect_to_site)
        monkeypatch.setattr(network, "FIRST_PAUSE", 0.001)
        monkeypatch.setenv("HRN_GBIF_URL", server.url)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
