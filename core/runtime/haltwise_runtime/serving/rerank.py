"""Reranking through the fields that Cohere's and Jina's clients send and read."""

import json
import uuid
from contextlib import AsyncExitStack
from typing import Any, final

from pydantic import ConfigDict, Field, StrictInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from haltwise_runtime.policy import Outcome
from haltwise_runtime.serving.requests import Budget, NamedInput, RequestParser

ROUTES = ("/rerank", "/v1/rerank", "/v2/rerank")
MOST_DOCUMENTS = 10_000
_USAGE = 'Send JSON such as {"query": "a question", "documents": ["one passage", "another"], "top_n": 1}.'


@final
class _RankBudget(Budget):
    top_k: int


@final
class _Body(Budget):
    """Other fields are passed over, and so is `model`: the server has one."""

    model_config = ConfigDict(extra="ignore")

    query: str
    documents: list[str | dict[str, Any]] = Field(max_length=MOST_DOCUMENTS)
    top_n: StrictInt | None = Field(default=None, ge=1)
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    model: str | None = None


@final
class RerankCall:
    """One request, from its body to its reply."""

    def __init__(self, parser: RequestParser) -> None:
        self._parser = parser

    async def parse(self, request: Request, stack: AsyncExitStack) -> tuple[list[NamedInput], Budget]:
        fields = dict(await self._parser.fields(request, stack))
        try:
            self._body = body = _Body.model_validate(dict(request.query_params) | fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise HTTPException(422, f"{first['loc'][0]}: {first['msg']}. {_USAGE}") from None
        passages = [self._text(index, each) for index, each in enumerate(body.documents)]
        depth = body.model_dump(include=set(Budget.model_fields))
        inputs = [NamedInput(body.query, (body.query, passages))] if passages else []
        return inputs, _RankBudget(**depth, top_k=body.top_n or len(passages) or 1)

    def _text(self, index: int, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        fields = self._body.rank_fields or ["text"]
        if missing := [name for name in fields if document.get(name) is None]:
            raise HTTPException(422, f"documents: number {index} has no {missing[0][:60]!r}. {_USAGE}")
        return "\n".join(each if isinstance(each := document[name], str) else json.dumps(each) for name in fields)

    def reply(self, outcomes: list[Outcome], notices: list[str]) -> dict[str, Any]:
        body, results = self._body, []
        for each in outcomes[0].answer["ranking"] if outcomes else ():
            document = body.documents[each["index"]]
            shown = {"document": {"text": document} if isinstance(document, str) else document}
            found = {"index": each["index"], "relevance_score": each["score"], "steps": each["steps"]}
            results.append(found | shown if body.return_documents else found)
        return {
            "id": str(uuid.uuid4()),
            "model": body.model or "haltwise",
            "results": results,
            "usage": {"total_tokens": sum(sum(each.sizes) for each in outcomes)},
            "meta": {"warnings": notices},
        }
