"""A real server on loopback, in a thread."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import httpx2
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import haltwise
import toys
from approximate import approximately
from haltwise.cli import main
from processes import HALTWISE, running, wait_for
from recordings import CHROME, SAFARI, record
from servers import STORED, served

TEXTS = [text for text, _ in toys.texts(12)]


@pytest.fixture(scope="module")
def text_server():
    with served("classification", max_mb=0.05, max_queue=40) as client:
        yield client


@pytest.fixture
def stalled(monkeypatch):
    """The model waits until this is set."""
    going, step = threading.Event(), haltwise.Core.step
    monkeypatch.setattr(haltwise.Core, "step", lambda *given, **named: going.wait(60) and step(*given, **named))
    yield going
    going.set()


def predicted(model, inputs, **options):
    return approximately([vars(each) for each in model.predict(inputs, **options)], 0.011)


def metric(client, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    )
    return sum(each.value for each in samples if each.name == name and each.labels == labels)


def raw(client, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port))
    connection.sendall(f"POST /predict HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n".encode() + body)
    return connection


@pytest.mark.parametrize(("name", "batching"), [("multilabel", "depth"), ("export", "depth"), ("tagging", "whole")])
def test_concurrent_requests_with_their_own_depths_get_predicts_answers(name, batching):
    depths = [{}, {"threshold": 0.2}, {"steps": 2}, {"threshold": 1}]
    asked = [(TEXTS[index : index + 1 + index % 3], depths[index % 4]) for index in range(len(TEXTS))]
    with served(name, batching=batching, batch_size=4) as client, ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(lambda each: client.post("/predict", json={"inputs": each[0], **each[1]}), asked))
        for reply, (texts, depth) in zip(replies, asked, strict=True):
            assert reply.json()["predictions"] == predicted(client.model, texts, **depth)
            assert reply.json()["threshold"] == (depth.get("threshold") if depth else client.model.threshold)
        assert metric(client, "haltwise_requests_total", status="200") == len(asked)
        assert metric(client, "haltwise_input_steps_count") == sum(len(texts) for texts, _ in asked)
        assert client.get("/health").json().items() >= {"status": "ok", "batching": batching, "queue": 0}.items()


def test_a_budget_caps_halting(text_server):
    reply = text_server.post("/predict?max_steps=2", json={"inputs": TEXTS}).json()
    assert (reply["max_steps"], {step for each in reply["predictions"] for step in each["steps"]}) == (2, {1, 2})


def test_text_comes_in_every_usual_form_and_stays_text(text_server):
    path = str(STORED / "inputs/texts.csv")
    (wanted,) = predicted(text_server.model, [path])
    as_curl_sends = {
        "content": json.dumps({"text": path}),
        "headers": {"content-type": "application/x-www-form-urlencoded"},
    }
    for form in ({"json": {"text": path}}, {"data": {"text": path}}, as_curl_sends):
        assert text_server.post("/predict", **form).json()["predictions"] == [wanted]
    reply = text_server.post("/predict", files={"files": ("a.txt", path.encode("utf-16"))}).json()
    assert reply["predictions"] == [wanted | {"input": "a.txt"}]
    assert (
        text_server.post("/predict", **as_curl_sends | {"content": "text=café 花"}).json()["predictions"][0]["input"]
        == "café 花"
    )
    assert "input 0: text longer" in text_server.post("/predict", json={"text": "spy " * 2000}).json()["notices"][0]


def test_uploads_get_predicts_answers_and_no_path_is_read(tmp_path):
    clip, rate = soundfile.read(STORED / "inputs/0.wav")
    soundfile.write(long := tmp_path / "long.flac", list(clip) * 12, rate)
    for name, paths in (("transcription", [long, STORED / "inputs/0.wav"]), ("detection", [STORED / "inputs/0.png"])):
        with served(name) as client:
            reply = client.post("/predict", files=[("files", (str(each), each.read_bytes())) for each in paths])
            assert reply.json()["predictions"] == predicted(client.model, paths)
            path = str(paths[0])
            for form in ({"json": {"inputs": [path]}}, {"data": {"text": path}}, {"data": {"files": path}}):
                reply = client.post("/predict", **form)
                assert (reply.status_code, "reads no path" in reply.text) == (422, True)
            reply = client.post("/predict", files={"files": (path, b"not that file")})
            assert (reply.status_code, path in reply.text, "upload." in reply.text) == (422, True, False)


def test_a_failure_is_timed_and_its_advice_names_the_senders_file(monkeypatch):
    def refuse(source):
        raise haltwise.HaltwiseError(f"{source}: run `convert {source.name}`.")

    with served("detection") as client:
        monkeypatch.setattr(client.model._loaded.modality, "read", refuse)
        reply = client.post("/predict", files={"files": ("my upload.png", b"?")})
        assert reply.json() == {"error": "input 0: my upload.png: run `convert my upload.png`."}
        assert metric(client, "haltwise_request_seconds_count") == 1


def test_what_a_browser_records_is_taken_under_any_name(tmp_path):
    clip, rate = soundfile.read(STORED / "inputs/0.wav")
    chrome = record(tmp_path / "a.webm", clip.repeat(48_000 // rate), **CHROME)
    safari = record(tmp_path / "a.mp4", clip, rate_hz=rate, **SAFARI)
    with served("transcription") as client:
        for path, name in product((chrome, safari), ("blob", "recording.wav", "recording.webm")):
            (answer,) = client.post("/predict", files={"file": (name, path.read_bytes())}).json()["predictions"]
            assert [answer | {"input": str(path)}] == predicted(client.model, [path])


def test_a_model_that_writes_is_served_in_whole_batches():
    with pytest.warns(haltwise.Notice, match="whole batches"), served("generation") as client:
        reply = client.post("/predict", json={"text": "the spy"})
        assert reply.json()["predictions"] == predicted(client.model, ["the spy"])


def test_a_fused_input_comes_as_a_form_and_is_batched_by_depth():
    picture = STORED / "inputs/1.png"
    with served("fused") as client:
        files = {"picture": (str(picture), picture.read_bytes())}
        reply = client.post("/predict", files=files, data={"question": "left"})
        assert reply.json()["predictions"] == predicted(client.model, [{"picture": picture, "question": "left"}])
        assert client.post("/predict", json={"picture": str(picture), "question": "left"}).status_code == 422
        assert client.get("/health").json()["batching"] == "depth"


@pytest.mark.parametrize(
    ("form", "status", "cause"),
    [
        ({"content": b"{"}, 400, "not JSON"),
        ({"content": b"[" * 40_000}, 400, "not JSON"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, "error"),
        ({"content": b"x", "headers": {"content-type": "image/png"}}, 415, "image/png"),
        ({"json": {"text": "x" * 60_000}}, 413, "0.05 MB"),
        ({"content": iter([b" " * 30_000] * 2)}, 413, "0.05 MB"),
        ({"json": {"inputs": ["x"] * 41}}, 413, "40 inputs"),
        ({"files": {"f": ("t.csv", b"text\nspy")}}, 422, "not a table"),
        ({"params": {"text": "x"}, "json": {}}, 422, "the query takes only"),
        ({"content": b"\xff\xd8", "headers": {"content-type": "application/x-www-form-urlencoded"}}, 400, "UTF-8"),
        ({"json": {"inputs": []}}, 422, "no input"),
        ({"json": {"inputs": ["spy", ""]}}, 422, "input 1: the text is empty"),
        ({"json": {"inputs": [7]}}, 422, "a string"),
        ({"json": {"text": "x", "treshold": 1}}, 422, "Did you mean 'threshold'"),
        ({"json": {"text": "x", "threshold": 2}}, 422, "threshold"),
        ({"json": {"text": "x", "steps": True}}, 422, "a number"),
        ({"json": {"text": "x", "steps": 10**9}}, 422, "at most 3"),
        ({"json": {"text": "x", "steps": 1, "threshold": 0.5}}, 422, "not both"),
    ],
)
def test_a_bad_request_is_told_its_cause(text_server, form, status, cause):
    reply = text_server.post("/predict", **form)
    assert (reply.status_code, cause in reply.text, list(reply.json())) == (status, True, ["error"])


_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters()), st.lists, max_leaves=3
)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(["text", "inputs", "threshold", "steps", "max_steps", "\ud800"]), _VALUES))
def test_no_json_makes_the_server_fail(text_server, body):
    assert text_server.post("/predict", content=json.dumps(body)).status_code in (200, 422)


def test_a_full_queue_says_to_retry_and_dropped_connections_give_their_places_back(stalled):
    body = b'{"inputs": ["spy", "salt"]}'
    with served("classification", max_queue=5) as client:
        connections = [raw(client, f"Content-Length: {len(body)}", each) for each in (body, body, body[:5])]
        wait_for(lambda: metric(client, "haltwise_queue_inputs") == 5)
        reply = client.post("/predict", json={"text": "spy"})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        for each in connections:
            each.close()
        wait_for(lambda: metric(client, "haltwise_requests_total", status="499") == 3)
        stalled.set()
        assert client.post("/predict", json={"inputs": TEXTS[:5]}).status_code == 200


def test_a_request_that_outlasts_the_shutdown_is_told_to_retry(monkeypatch):
    monkeypatch.setattr("haltwise_runtime.serving.run._SHUTDOWN_SECONDS", 0.05)
    with served("export") as client:
        connection = raw(client, "Content-Length: 9", b"{")
        wait_for(lambda: metric(client, "haltwise_queue_inputs") == 1)
    with connection:
        assert b" 503 " in connection.recv(99)


def test_a_request_that_never_ends_times_out(text_server, monkeypatch):
    monkeypatch.setattr("haltwise_runtime.serving.requests.UPLOAD_SECONDS", 0.05)
    with raw(text_server, "Content-Length: 9", b"{") as connection:
        assert b" 408 " in connection.recv(99)


def test_the_threshold_gives_way_to_its_floor_and_comes_back(monkeypatch):
    monkeypatch.setattr("haltwise_runtime.serving.latency._SHORTEST_PERIOD_S", 0.02)
    with served("classification", latency_ms=1e-6, min_threshold=0.01) as client:  # No answer is ever that quick.
        wait_for(lambda: client.post("/predict", json={"text": "spy"}).json()["threshold"] == 0.01)
        reply = client.post("/predict", json={"inputs": TEXTS}).json()
        assert reply["predictions"] == predicted(client.model, TEXTS, threshold=reply["threshold"])
        assert client.post("/predict", json={"text": "spy", "threshold": 0.9}).json()["threshold"] == 0.9
        wait_for(lambda: client.get("/health").json()["threshold"] == client.model.threshold)


@pytest.mark.slow
def test_the_command_listens_on_loopback_and_stops_when_told(capsys):
    with running([*HALTWISE, "serve", STORED / "export", "--port", 0, "--json"]) as process:
        url = json.loads(process.stdout.readline())["url"]
        assert url.startswith("http://127.0.0.1:")
        assert httpx2.post(f"{url}/predict", json={"text": "spy"}, timeout=60, trust_env=False).status_code == 200
        assert main(["serve", str(STORED / "export"), "--port", url.rpartition(":")[2]]) == 1
        assert "already in use" in capsys.readouterr().err
        process.terminate()
        assert process.communicate(timeout=60)[1] == ""


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("export", "--min-threshold 0.1", "--latency-ms"),
        ("export", "--latency-ms 9 --min-threshold 1.5", "the model's threshold"),
        ("export", "--max-queue 0", "above 0"),
        ("embedding", "--latency-ms 9", "fixed depth"),
        ("joint", "", "--stream"),
    ],
)
def test_bad_settings_are_refused(name, flags, cause, capsys):
    assert main(["serve", str(STORED / name), "--port", "0", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_long_document_is_served_with_its_entities():
    text = " ".join(TEXTS * 3)
    with served("bert-tagger") as client:
        (found,) = client.post("/predict", json={"inputs": [text]}).json()["predictions"]
        wanted = vars(client.model.predict([text])[0])
    assert len(found["labels"]) == len(found["steps"]) == len(text.split()) > 100
    assert found["entities"] == approximately(wanted["entities"], 1e-4, 1e-5) != []
