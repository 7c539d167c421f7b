from urllib.parse import urlsplit

import httpx
import pytest
from fastapi import Request

from hrn.errors import HrnError
from hrn.web.server import Server, create_app


@pytest.fixture(scope="module")
def client():
    app = create_app("test")

    @app.post("/length")
    async def length(request: Request):
        return len(await request.body())

    @app.get("/mistake")
    def mistake():
        raise HrnError("Name a node.")

    with (
        Server(app, private=True, max_bytes=1000).in_background() as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        yield client


def test_only_the_link_with_its_token_is_served(client):
    assert client.base_url.host == "127.0.0.1"
    assert client.post("length", content=b"abc").json() == 3
    for path in ("/", "/length", "/wrong/length", "/é/length"):
        assert client.post(client.base_url.join(path)).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(client, headers, status):
    assert client.post("length", headers=headers).status_code == status


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(client):
    assert client.post("length", content=b"x" * 1000).status_code == 200
    assert client.post("length", content=b"x" * 1001).status_code == 413
    assert client.post("length", content=iter([b"x" * 600] * 2)).status_code == 413


def test_a_mistake_is_a_message(client):
    reply = client.get("mistake")
    assert (reply.status_code, reply.json()) == (400, {"detail": "Name a node."})
    assert "default-src 'self'" in reply.headers["content-security-policy"]


def test_a_port_in_use_is_named(client):
    port = urlsplit(str(client.base_url)).port
    with pytest.raises(HrnError, match=f"port {port}.*another --port"):
        Server(create_app("second"), port=port)
