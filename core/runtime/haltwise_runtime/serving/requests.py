"""From the bytes of a request to its inputs. A string in it is never a path."""

import asyncio
import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any, final
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from haltwise_runtime.errors import suggest
from haltwise_runtime.examples import suffix_among
from haltwise_runtime.pairs import PAIR_COLUMNS, as_pair
from haltwise_runtime.pipeline import Pipeline, Reading

UPLOAD_SECONDS = 60
_PLAIN_FORM = "application/x-www-form-urlencoded"
_BEFORE_JSON = b" \t\r\n\xef\xbb\xbf"
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx")
_TEXT_KEYS = ("text", "inputs")


class Budget(BaseModel):
    """How deep a request asks to go."""

    model_config = ConfigDict(extra="forbid")

    threshold: float | None = Field(default=None, ge=0, le=1, allow_inf_nan=False)
    max_steps: int | None = Field(default=None, ge=1)
    steps: int | None = Field(default=None, ge=1)

    @property
    def asked(self) -> dict[str, Any]:
        """Of the task."""
        return self.model_dump(exclude=set(Budget.model_fields))

    @field_validator("threshold", "max_steps", "steps", mode="before")
    @classmethod
    def _is_no_flag(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it must be a number")
        return value


@final
class SpeechBudget(Budget):
    language: str | None = None
    translate: bool | None = None
    prompt: str | None = None
    word_times: bool | None = None


@final
@dataclass(frozen=True)
class NamedInput:
    """One input: the name that the reply gives it, and what its modality reads."""

    name: Any
    source: Any

    @property
    def uploads(self) -> dict[Path, str]:
        """The name that the sender gave each of its files."""
        is_fused = isinstance(self.source, dict)
        pairs = zip(self.source.values(), self.name.values(), strict=True) if is_fused else [(self.source, self.name)]
        return {source: name for source, name in pairs if isinstance(source, Path)}


@final
class RequestParser:
    def __init__(self, model: Pipeline, *, most_bytes: int, most_inputs: int) -> None:
        self._modality, self._parts, self._ranks = model.modality, model.parts, model.task._ranks
        self._most_bytes, self._most_inputs = most_bytes, most_inputs
        self._budget = SpeechBudget if model.task._transcribes else Budget

    async def fields(self, request: Request, stack: AsyncExitStack) -> Iterable[tuple[str, Any]]:
        """Of its body, within the limits of size and time."""
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                return await self._fields(self._bounded(request), stack)
        except TimeoutError:
            raise HTTPException(408, f"the request did not arrive within {UPLOAD_SECONDS} s.") from None

    async def parse(self, request: Request, stack: AsyncExitStack) -> tuple[list[NamedInput], Budget]:
        """Uploads are files of the server's own naming, which go when `stack` closes."""
        fields, known = await self.fields(request, stack), self._budget.model_fields
        parts, inputs, settings = self._parts, list[tuple[str, Any]](), dict[str, Any](request.query_params)
        for key in settings.keys() - known.keys():
            raise HTTPException(422, f"the query takes only {', '.join(known)}, and not {key[:60]!r}.")
        for key, value in self._with_pairs(list(fields)):
            if isinstance(value, UploadFile) or key in (parts or _TEXT_KEYS):
                inputs += [(key, each) for each in (value if isinstance(value, list) else [value])]
            elif self._modality.needs_pairs and any(key in names for names in PAIR_COLUMNS):
                raise HTTPException(422, f"{key!r} is half of a pair, and the other is missing. {self._usage}")
            elif key in known or self._modality.is_inline:
                settings[key] = value
            else:
                raise HTTPException(422, f"the field {key[:60]!r} is no file and no setting. {self._usage}")
        budget = _budget(self._budget, settings)
        if not inputs:
            raise HTTPException(422, f"the request has no input. {self._usage}")
        if len(inputs) > self._most_inputs:
            raise HTTPException(413, f"a request may hold at most {self._most_inputs} inputs. Send fewer at a time.")
        if not parts:
            return [await self.input(value, self._modality, stack) for _, value in inputs], budget
        if (keys := sorted(key[:60] for key, _ in inputs)) != sorted(parts):
            raise HTTPException(
                422, f"a request holds one fused input, but this has {', '.join(keys[:9])}. {self._usage}"
            )
        found = {key: await self.input(value, parts[key], stack) for key, value in inputs}
        names = {key: each.name for key, each in found.items()}
        return [NamedInput(names, {key: each.source for key, each in found.items()})], budget

    def _with_pairs(self, fields: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Fields such as `question` and `context` become one input."""
        given = dict(fields) if self._modality.takes_pairs else {}
        for names in (each for each in PAIR_COLUMNS if given.keys() >= {*each}):
            return [("inputs", [[given[name] for name in names]]), *(each for each in fields if each[0] not in names)]
        return fields

    @property
    def _usage(self) -> str:
        if self._modality.needs_pairs:
            rerank = ', or to /rerank {"query": "a question", "documents": ["a passage"]}' * self._ranks
            return f'Send JSON such as {{"inputs": [["a question", "its context"]]}}{rerank}.'
        if self._parts:
            return f"Send a form with one field for each of {', '.join(self._parts)}."
        if self._modality.is_inline:
            return 'Send JSON such as {"inputs": ["one text", "another"]}.'
        return "Upload files as a form, as with `curl -F files=@FILE`. The server reads no path."

    def _bounded(self, request: Request) -> Request:
        received, length = 0, request.headers.get("content-length", "")

        def check(size: int) -> None:
            if size > self._most_bytes:
                raise HTTPException(413, f"a request may hold at most {self._most_bytes / 1e6:g} MB (--max-mb).")

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            check(received := received + len(message.get("body", b"")))
            return message

        check(int(length) if length.isdecimal() else 0)
        return Request(request.scope, receive)

    async def _fields(self, request: Request, stack: AsyncExitStack) -> Iterable[tuple[str, Any]]:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        # `curl -d` sends anything under this type, JSON too, and leaves text unquoted.
        if kind == _PLAIN_FORM and not (await request.body()).lstrip(_BEFORE_JSON).startswith(b"{"):
            try:
                return parse_qsl((await request.body()).decode(), keep_blank_values=True, errors="strict")
            except UnicodeError:
                raise HTTPException(400, f"the body is no form in UTF-8. {self._usage}") from None
        if kind == "multipart/form-data":
            most = self._most_inputs + len(self._budget.model_fields)
            try:
                form = await request.form(max_files=most, max_fields=most, max_part_size=self._most_bytes)
            except HTTPException as error:
                raise HTTPException(413 if "Too many" in error.detail else error.status_code, error.detail) from None
            except ValueError as error:
                raise HTTPException(400, f"the form is damaged: {error}") from None
            stack.push_async_callback(form.close)
            return form.multi_items()
        if kind not in ("application/json", _PLAIN_FORM, ""):
            raise HTTPException(415, f"the content type {kind[:60]!r} is not taken. {self._usage}")
        try:
            body = json.loads(await request.body())
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"the body is not JSON: {error}. {self._usage}") from None
        if not isinstance(body, dict):
            raise HTTPException(422, f"the body is no JSON object. {self._usage}")
        return body.items()

    async def input(self, value: Any, modality: Reading, stack: AsyncExitStack) -> NamedInput:
        if isinstance(value, UploadFile):
            suffix = PurePath(value.filename or "").suffix.lower()
            if suffix in _TABLES and suffix not in modality.suffixes:
                raise HTTPException(422, f"an uploaded file is one input, and not a table of them. {self._usage}")
            suffix = suffix_among(value.filename or "", modality.suffixes) or next(iter(modality.suffixes), "")
            path = Path(stack.enter_context(TemporaryDirectory(prefix="haltwise-")), f"upload{suffix}")
            with path.open("wb") as file:
                shutil.copyfileobj(value.file, file)
            return NamedInput(value.filename or "upload", path)
        if modality.takes_pairs and (pair := as_pair(value)):
            return NamedInput(list(pair), pair)
        if modality.needs_pairs:
            raise HTTPException(422, f"an input must be two strings. {self._usage}")
        if not (isinstance(value, str) and modality.is_inline):
            raise HTTPException(
                422, f"an input must be {'a string' if modality.is_inline else 'a file'}. {self._usage}"
            )
        return NamedInput(value, value)


def _budget(kind: type[Budget], settings: Mapping[str, Any]) -> Budget:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])[:60] if first["loc"] else "a key"
        if first["type"] == "extra_forbidden":
            raise HTTPException(422, f"{key!r} is unknown. {suggest(key, [*_TEXT_KEYS, *kind.model_fields])}") from None
        raise HTTPException(422, f"{key}: {first['msg']}.") from None
