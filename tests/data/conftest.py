import hashlib
import io
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from hrn.data.read import read_collection
from hrn.data.readers import benchmarks
from hrn.data.readers.download import Remote


@pytest.fixture
def table(save):
    """Write `labels.csv` with an image column in front, and the photos 0.png, 1.png and so on."""

    def write(header, *rows, delimiter=","):
        lines = [f"image{delimiter}{header}"]
        lines += [f"{save(f'{at}.png', at)}{delimiter}{row}" for at, row in enumerate(rows)]
        Path("labels.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return Path("labels.csv")

    return write


@pytest.fixture
def labels():
    """The labels that are read from some data, as whole paths."""

    def read(data, **options):
        collection = read_collection(data=data, **options)
        return [collection.tree.full_name(node) for node in collection.nodes]

    return read


@pytest.fixture
def taxonomy():
    path = Path("tree.csv")
    path.write_text(
        "order,family,species\n"
        "Passeriformes,Corvidae,Blue Jay\n"
        "Passeriformes,Corvidae,Fish Crow\n"
        "Passeriformes,Paridae,Great Tit\n"
        "Anseriformes,Anatidae,Gadwall\n"
    )
    return path


class Server(ThreadingHTTPServer):
    """Serves `files` on loopback, and misbehaves as its other attributes say."""

    content_type = "application/octet-stream"
    honours_ranges = True
    breaks_after = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.starts = {}, []

    def offer(self, name, content):
        self.files[f"/{name}"] = content
        url = f"http://127.0.0.1:{self.server_port}/{name}"
        return Remote(url, "sha256", hashlib.sha256(content).hexdigest())

    def offer_archive(self, name, members):
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w:gz") as archive:
            for path, data in members.items():
                member = tarfile.TarInfo(path)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return self.offer(name, content.getvalue())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(asked)
        start = asked if server.honours_ranges else 0
        if self.path not in server.files:
            return self.send_error(404)
        if not (content := server.files[self.path][start:]):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Type", server.content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: server.breaks_after])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as running:
        Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def no_real_hosts(monkeypatch):
    """A test that has not offered a benchmark's files must not fetch the real ones."""
    monkeypatch.setattr(benchmarks, "CUB", None)
    monkeypatch.setattr(benchmarks, "AIRCRAFT", None)
    monkeypatch.setattr(benchmarks, "CARS", None)
