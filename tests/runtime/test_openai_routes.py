"""OpenAI's own client, against our server on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from approximate import approximately
from haltwise_runtime.decoding.speech.subtitles import as_file
from servers import STORED, served

CLIP = STORED / "inputs/0.wav"


@contextmanager
def calling(name):
    with served(name, max_mb=1) as server:
        settings = {"api_key": "none", "max_retries": 0, "http_client": openai.DefaultHttpxClient(trust_env=False)}
        with openai.OpenAI(base_url=f"{server.base_url}/v1", **settings) as client:
            yield client.audio, server


@pytest.fixture(scope="module")
def whisper():
    with calling("../format-2/export-whisper") as pair:
        yield pair


def test_each_response_format_holds_the_models_answer(whisper):
    (audio, server), given = whisper, {"model": "whisper-1", "file": CLIP, "language": "de", "temperature": 0.2}
    (wanted,) = server.model.predict([CLIP], language="de")
    assert audio.transcriptions.create(**given).text == wanted.text != ""
    for format in ("text", "srt", "vtt"):
        found = audio.transcriptions.create(**given, response_format=format)
        assert found == as_file(format.replace("text", "txt"), vars(wanted)) + "\n"
    found = audio.transcriptions.create(**given, response_format="verbose_json", timestamp_granularities=["word"])
    assert (found.language, [each.to_dict() for each in found.words]) == ("german", approximately(wanted.words))
    assert [(e.id, e.text, e.avg_logprob < 0) for e in found.segments] == [
        (index, each["text"], True) for index, each in enumerate(wanted.segments)
    ]
    assert found.segments[-1].end <= found.duration + 1e-3


def test_a_front_end_finds_a_model_to_offer(whisper):
    assert [each.id for each in whisper[0]._client.models.list()] == ["whisper-1"]


def test_requests_that_arrive_together_keep_their_own_options(whisper):
    (audio, server), prompts = whisper, ["", "spy", "salt", "spy"] * 2
    with ThreadPoolExecutor(8) as threads:
        found = list(
            threads.map(lambda each: audio.translations.create(model="", file=CLIP, prompt=each).text, prompts)
        )
    assert found == [server.model.predict([CLIP], translate=True, prompt=each)[0].text for each in prompts]
    assert found[0] != found[1]
    reply = server.post("/predict?translate=true", files={"file": CLIP.read_bytes()}, data={"prompt": "spy"})
    assert reply.json()["predictions"][0]["text"] == found[1]


@pytest.mark.parametrize(
    ("options", "status", "param", "message"),
    [
        ({"response_format": "pdf"}, 400, "response_format", "'verbose_json'"),
        ({"stream": True}, 400, "stream", "whole"),
        ({"language": "xx"}, 400, None, "no language 'xx'"),
        ({"file": ("mine.mp3", b"no sound")}, 400, None, "mine.mp3: is corrupt"),
        ({"file": ("long.wav", bytes(1_000_001))}, 413, None, "at most 1 MB"),
    ],
)
def test_errors_have_openais_shape(whisper, options, status, param, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        whisper[0].transcriptions.create(**{"model": "whisper-1", "file": CLIP} | options)
    assert (caught.value.status_code, caught.value.param, caught.value.type) == (status, param, "invalid_request_error")


def test_a_ctc_model_transcribes_but_cannot_translate():
    with calling("transcription") as (audio, server):
        found = audio.transcriptions.create(model="", file=CLIP, language="en", response_format="srt")
        assert found.split("\n")[2] == server.model.predict([CLIP])[0].text != ""
        with pytest.raises(openai.BadRequestError, match="translate is for Whisper"):
            audio.translations.create(model="", file=CLIP)
