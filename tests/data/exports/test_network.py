import time
from email.utils import formatdate
from threading import Barrier, Lock
from types import SimpleNamespace

import pytest

from hrn.data import network
from hrn.data.network import Client, NetworkError, is_public

PUBLIC = "93.184.216.34"  # only ever resolved to; the `site` fixture allows no connection to it


def get(url, allow_private=True, most=1000):
    with Client(allow_private=allow_private) as client:
        return client.read(url, most)


def test_which_addresses_are_public():
    assert is_public(PUBLIC) and is_public("2606:4700::1") and is_public(f"64:ff9b::{PUBLIC}")
    private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1"
    private += " ::1 :: fe80::1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    assert not list(filter(is_public, private.split()))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "inside.test", "turncoat.test"])
def test_a_private_host_gets_no_request(host, site, names):
    names |= {"inside.test": "127.0.0.1", "turncoat.test": [PUBLIC, "127.0.0.1", "127.0.0.1"]}
    site.pages["/a"] = b"a"
    url = f"http://{host}:{site.server_port}/a"
    with pytest.raises(NetworkError, match=r"private network.*--allow-private"):
        get(url, allow_private=False)
    assert not site.hits
    assert get(url) == b"a"


def test_behind_a_proxy_and_across_redirects(site, names, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    names |= {"photos.test": PUBLIC, "inside.test": "127.0.0.1"}
    site.pages["http://photos.test/a"] = (302, {"Location": "http://unresolved.test/b"}, b"")
    site.pages["http://unresolved.test/b"] = b"b"
    assert get("http://photos.test/a", allow_private=False) == b"b"
    for host in ("inside.test", "127.0.0.1", "intranet", "nas.local"):
        site.hits.clear()
        site.pages["http://photos.test/a"] = (302, {"Location": f"http://{host}/b"}, b"")
        with pytest.raises(NetworkError, match="private network"):
            get("http://photos.test/a", allow_private=False)
        assert list(site.hits) == ["http://photos.test/a"]


@pytest.mark.parametrize(
    ("page", "message", "hits"),
    [
        ((404, {}, b""), "404 Not Found", 1),
        ((503, {}, b""), "503", 4),
        ((429, {"Retry-After": 3600}, b""), "pause of 60 minutes", 1),
        ((200, {"Content-Length": 20}, b"half"), "broke off", 4),
        ((200, {"Content-Length": 10**9}, b"x"), "larger than the limit", 1),
        ((200, {"Content-Length": None}, b"x" * 1001), "larger than the limit", 1),
        ((302, {"Location": "/a"}, b""), "redirects more than 10", 10),
        ((302, {"Location": "file:///a.jpg"}, b""), "not a web address", 1),
    ],
)
def test_failures(page, message, hits, site):
    site.pages["/a"] = page
    with pytest.raises(NetworkError, match=message):
        get(f"{site.url}/a")
    assert site.hits["/a"] == hits


@pytest.mark.parametrize("retry_after", ["120", formatdate(1e9 + 120, usegmt=True)])
def test_retry_after_is_waited_for(retry_after, site, monkeypatch):
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), time=lambda: 1e9)
    monkeypatch.setattr(network, "time", clock)
    monkeypatch.setattr(Client, "_pause", lambda self, seconds: pauses.append(seconds))
    site.pages["/a"] = [(429, {"Retry-After": retry_after}, b""), b"a"]
    assert get(f"{site.url}/a") == b"a"
    assert sum(pauses) == pytest.approx(120)


def test_a_host_that_is_down_is_given_up(site):
    site.pages["/a"] = (503, {}, b"")
    with Client(allow_private=True) as client:
        for _ in range(15):
            with pytest.raises(NetworkError):
                client.read(f"{site.url}/a", 10)
    assert site.hits["/a"] == 40


def test_a_host_gets_four_requests_at_once(site):
    together, lock, counts = Barrier(4, timeout=20), Lock(), [0]

    def page():
        with lock:
            counts.append(counts[-1] + 1)
        together.wait()
        time.sleep(0.01)
        with lock:
            counts.append(counts[-1] - 1)
        return b"a"

    site.pages["/a"] = page
    with Client(allow_private=True) as client:
        assert set(client.map(lambda url: client.read(url, 10), [f"{site.url}/a"] * 12)) == {b"a"}
    assert max(counts) == 4
