import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.specs.openapi.checks import positive_data_acceptance

import hrn
from hrn.web import queueing, service
from hrn.web.server import Server

TOKEN = {"Authorization": "Bearer secret"}


@contextmanager
def running(classifier, **options):
    app = service.service_app(classifier, **options)
    with (
        Server(app, authenticates="token" in options).in_background() as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        yield client


@pytest.fixture
def client(trained):
    with running(trained) as client:
        yield client


@pytest.fixture
def paths(creatures):
    return sorted(creatures.parent.glob("photos/*"))[::20]


def form(*paths, field="photos"):
    return [(field, (path.name, path.read_bytes())) for path in paths]


@pytest.fixture
def held(trained, monkeypatch):
    """Keeps the model busy with its first batch until `release` is set."""
    gate, score = SimpleNamespace(sizes=[], release=threading.Event()), trained.score

    def wait(results):
        gate.sizes.append(len(results))
        assert gate.release.wait(120)
        return score(results)

    monkeypatch.setattr(trained, "score", wait)
    return gate


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_the_rows_are_those_of_predict(client, trained, paths):
    files = [*form(*paths), ("photos", ("notes.txt", b"no photo"))]
    *rows, bad = client.post("predict", files=files, params={"accuracy": 0.8}).json()
    wanted = trained.predict(paths, 0.8).assign(image=[path.name for path in paths])
    pd.testing.assert_frame_equal(pd.DataFrame(rows), wanted, atol=1e-2)
    assert "notes.txt" in bad["error"] and bad["confidence"] is None
    assert metric(client, "hrn_rows_total", outcome="unreadable") == 1
    assert metric(client, "hrn_request_seconds_count", path="/predict", status="200") == 1


def test_a_requests_photos_may_be_one_observation_within_a_list(trained, paths):
    with running(trained, only=["Flyer"]) as client:
        (row,) = client.post("predict?per=observation", files=form(*paths[:2])).json()
    table = pd.DataFrame({"image": paths[:2], "observation": "a"})
    wanted = trained.predict(table, per="observation", only=["Flyer"]).iloc[0]
    assert (row["photos"], row["species"]) == (2, wanted["species"])
    assert row["runner_up_p"] == pytest.approx(wanted["runner_up_p"], abs=1e-2)


def test_heat_maps_and_the_tree_are_served(client, trained, paths):
    photo = form(paths[0], field="photo")
    picture = Image.open(BytesIO(client.post("explain", files=photo).content))
    assert picture.size == trained.explain(paths[0]).figure.size
    assert "Did you mean" in client.post("explain?node=Flier", files=photo).json()["detail"]
    last = (nodes := client.get("tree").json()["nodes"])[-1]
    assert last["path"] == f"{nodes[last['parent']]['path']} > {last['name']}"


def test_waiting_requests_share_a_batch_and_one_too_many_is_told_to_retry(trained, paths, held):
    with running(trained, queue=4) as client, ThreadPoolExecutor(4) as callers:
        replies = [callers.submit(client.post, "predict", files=form(paths[0]))]
        until(lambda: held.sizes)
        replies += [callers.submit(client.post, "predict", files=form(p)) for p in paths[1:4]]
        until(lambda: metric(client, "hrn_queue_requests") == 4)
        refused = client.post("predict", files=form(paths[0]))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.get("health").json() == {"status": "ok"}
        held.release.set()
        found = [reply.result().json()[0]["order_p"] for reply in replies]
        assert client.post("predict", files=form(paths[0])).status_code == 200
    assert held.sizes[0] == 1 and held.sizes[1] > 1
    assert found == pytest.approx(trained.predict(paths[:4])["order_p"].tolist(), abs=1e-2)


def test_sizes_are_limited_before_decoding(client, paths, monkeypatch):
    Image.new("1", (9000, 9000)).save(bomb := BytesIO(), "PNG")
    (row,) = client.post("predict", files={"photos": ("a.png", bomb.getvalue()[:200])}).json()
    assert "70,000,000 pixels" in row["error"]
    assert client.post("predict", files=[("photos", ("a", b"x"))] * 257).status_code == 413
    monkeypatch.setattr(queueing, "MOST_QUEUED_BYTES", 20_000)
    assert client.post("predict", files={"photos": bytes(30_000)}).status_code == 503
    assert client.post("predict", files=form(paths[0])).status_code == 200


def test_a_stalled_upload_loses_its_place(client, monkeypatch):
    monkeypatch.setattr(queueing, "SILENCE_SECONDS", 0.05)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as caller:
        caller.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"Content-Type: multipart/form-data; boundary=x\r\n\r\n"
        )
        assert caller.recv(12) == b"HTTP/1.1 408"


def test_the_service_outlives_a_failure_of_the_model(client, trained, paths, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trained, "classify", lambda features: 1 / 0)
        reply = client.post("predict", files=form(paths[0]), headers={"Connection": "close"})
    assert reply.status_code == 500
    assert client.post("predict", files=form(paths[0])).status_code == 200


def test_a_token_guards_all_but_health_and_the_docs(trained, paths, monkeypatch):
    with running(trained, token="secret") as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "secret"}):
            assert client.post("predict", files=form(paths[0]), headers=headers).status_code == 401
        statuses = [client.get(path).status_code for path in ("tree", "metrics", "health", "docs")]
        assert statuses == [401, 401, 200, 200]
        assert client.get("tree", headers=TOKEN | {"Host": "proxy.example"}).status_code == 200
        assert "://" not in client.get("docs").text
    monkeypatch.delenv("HRN_TOKEN", raising=False)
    with pytest.raises(hrn.HrnError, match="needs a token"):
        hrn.serve(trained, host="0.0.0.0", port=0)


def test_sigterm_finishes_the_requests_in_progress(trained, paths, held, monkeypatch):
    urls = []
    monkeypatch.setattr(service, "Server", lambda *a, **k: urls.append(Server(*a, **k)) or urls[0])

    def call():
        until(lambda: urls)
        return httpx.post(f"{urls[0].url}predict", files=form(*paths), trust_env=False, timeout=120)

    def stop():
        until(lambda: held.sizes)
        os.kill(os.getpid(), signal.SIGTERM)
        until(lambda: urls[0]._socket.fileno() < 0)
        held.release.set()

    with ThreadPoolExecutor(2) as threads:
        reply, _ = threads.submit(call), threads.submit(stop)
        hrn.serve(trained, port=0)
    assert len(reply.result().json()) == len(paths)


@pytest.mark.parametrize("path", ["/predict", "/explain", "/tree", "/metrics", "/health"])
def test_replies_follow_the_openapi_schema(path, trained):
    # Random bytes are no photo, so a request that fits the schema may still be refused.
    lenient = [positive_data_acceptance]
    modes = [schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE]
    with running(trained, token="secret") as client:
        schema = schemathesis.openapi.from_url(f"{client.base_url}openapi.json")
        (operation,) = schema[path].values()

        @settings(
            max_examples=8,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(
            strategies.one_of(
                [operation.as_strategy(mode) for mode in modes[: 1 + (operation.method == "post")]]
            )
        )
        def check(case):
            case.call_and_validate(headers=TOKEN, excluded_checks=lenient)

        check()
