"""Speech through the fields, response formats and errors of OpenAI's audio API."""

import asyncio
import zlib
from contextlib import AsyncExitStack
from typing import Any, Literal, final

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from haltwise_runtime.decoding.speech.subtitles import as_file, timed_segments
from haltwise_runtime.pipeline import Answer, Pipeline
from haltwise_runtime.serving.requests import NamedInput, RequestParser, SpeechBudget

ROUTES = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
MODELS = {"object": "list", "data": [{"id": "whisper-1", "object": "model", "created": 0, "owned_by": "haltwise"}]}
"""Front ends offer what this lists. Any name is answered, so it has the one that they look for."""
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


@final
class BadField(HTTPException):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(400, f"{name}: {cause}")
        self.name = name


@final
class _Form(BaseModel):
    """`model` and `temperature` are passed over: the server has one model, and it never samples."""

    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: float = Field(default=0, ge=0, le=1)
    timestamp_granularities: list[Literal["word", "segment"]] = []
    stream: bool = False


@final
class AudioCall:
    """One request, from its form to its reply."""

    def __init__(self, model: Pipeline, parser: RequestParser, task: str) -> None:
        self._model, self._parser, self._task = model, parser, task

    async def parse(self, request: Request, stack: AsyncExitStack) -> tuple[list[NamedInput], SpeechBudget]:
        fields = [
            (key.removesuffix("[]"), each) for key, each in await self._parser.fields(request, stack) if each != ""
        ]
        files, grains = ([each for key, each in fields if key == name] for name in ("file", "timestamp_granularities"))
        if len(files) != 1 or not isinstance(files[0], UploadFile):
            raise BadField("file", "upload one audio file in a form, as with `curl -F file=@talk.m4a`.")
        try:
            self._form = form = _Form.model_validate(dict(fields) | {"timestamp_granularities": grains})
        except ValidationError as error:
            raise BadField(str((first := error.errors()[0])["loc"][0]), f"{first['msg']}.") from None
        if form.stream:
            raise BadField("stream", "this server sends a transcript whole.")
        given = await self._parser.input(files[0], self._model.modality, stack)
        if form.response_format == "verbose_json":
            self._duration = await asyncio.to_thread(self._model.modality._extent, given.source)
        options: Any = {"language": form.language, "prompt": form.prompt, "translate": self._task == "translate"}
        return [given], SpeechBudget(**options, word_times=True)

    def reply(self, answer: Answer) -> tuple[Any, str | None]:
        """JSON, or text with its media type."""
        if (format := self._form.response_format) in _MEDIA_TYPES:
            return as_file("txt" if format == "text" else format, answer) + "\n", _MEDIA_TYPES[format]
        if format == "json":
            return {"text": answer["text"]}, None
        segments, grains = timed_segments(answer), self._form.timestamp_granularities
        detailed: Any = zip(segments, answer.get("_details") or [{}] * len(segments), strict=True)
        return {
            "task": self._task,
            "language": "english" if self._task == "translate" else answer.get("_language_name", "unknown"),
            "duration": self._duration or max((each["end"] for each in segments), default=0.0),
            "text": answer["text"],
            "segments": [_segment(index, *each) for index, each in enumerate(detailed)],
            **({"words": answer["words"]} if "word" in grains else {}),
        }, None


def _segment(index: int, timed: Answer, details: Answer) -> dict[str, Any]:
    ratio = len(text := timed["text"].encode()) / len(zlib.compress(text))
    return {"id": index, **timed, "temperature": 0.0, "compression_ratio": ratio, **details}


def refusal(message: str, status: int, error: BaseException | None) -> tuple[dict[str, Any], int]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    fields = {"message": message, "type": kind, "param": error.name if isinstance(error, BadField) else None}
    return {"error": fields | {"code": None}}, 400 if status == 422 else status
