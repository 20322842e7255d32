"""The routes."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from haltwise_runtime.errors import HaltwiseError, describe
from haltwise_runtime.serving import openai, rerank
from haltwise_runtime.serving.batching import DepthWise
from haltwise_runtime.serving.service import Service
from haltwise_runtime.serving.worker import Worker

_GONE = 499  # Nobody hears it, but it is counted.


def make_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker = Worker(service.batcher)
        yield
        service.worker.close()
        service.threads.shutdown(cancel_futures=True)

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    async def predict(request: Request) -> Response:
        return _reply((await service.answer(request, service.parser.parse)).as_json())

    async def transcribe(request: Request) -> Response:
        call = openai.AudioCall(service.model, service.parser, openai.ROUTES[request.scope["path"]])
        content, media_type = call.reply((await service.answer(request, call.parse)).outcomes[0].answer)
        return Response(content, media_type=media_type) if media_type else _reply(content)

    async def rank(request: Request) -> Response:
        answers = await service.answer(request, (call := rerank.RerankCall(service.parser)).parse)
        return _reply(call.reply(answers.outcomes, answers.notices))

    routes = {"/predict": predict} | dict.fromkeys(openai.ROUTES if service.model.task._transcribes else (), transcribe)
    routes |= dict.fromkeys(rerank.ROUTES if service.model.task._ranks else (), rank)
    for path, answer in routes.items():  # Each reads its own body, so FastAPI's solver would only cost time.
        app.add_route(path, partial(_counted, service, answer), ["POST"])

    if service.model.task._transcribes:
        app.add_route("/v1/models", lambda _: _reply(openai.MODELS))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        policy, is_well = service.policy(), service.worker.is_alive
        facts = {
            "status": "ok" if is_well else "failed",
            **service.model.names,
            "threshold": policy.threshold,
            "max_steps": policy.max_steps,
            "batching": "depth" if isinstance(service.batcher, DepthWise) else "whole",
            "queue": service.held,
        }
        return _reply(facts, 200 if is_well else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        known = f"the routes are {', '.join(f'POST {each}' for each in routes)}, GET /health and GET /metrics."
        return _refusal(request, known, error.status_code, error.headers)

    return app


async def _counted(service: Service, answer: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
    arrived = time.monotonic()
    try:
        reply = await answer(request)
    except ClientDisconnect:
        reply = _refusal(request, "the client has gone.", _GONE)
    except asyncio.CancelledError:
        reply = _refusal(request, "the server is stopping. Try again shortly.", 503, {"Retry-After": "1"})
    except HTTPException as error:
        reply = _refusal(request, error.detail, error.status_code, error.headers, error)
    except HaltwiseError as error:
        reply = _refusal(request, str(error), 422)
    except Exception as error:
        print(f"error: {describe(error)}", file=sys.stderr, flush=True)
        reply = _refusal(request, "the server failed on this request. Its log has the cause.", 500)
    service.metrics.requests.labels(reply.status_code).inc()
    service.metrics.seconds.observe(time.monotonic() - arrived)
    return reply


def _refusal(
    request: Request,
    message: str,
    status: int,
    headers: Mapping[str, str] | None = None,
    error: Exception | None = None,
) -> Response:
    if request.scope["path"] in rerank.ROUTES:  # Cohere's clients read the second key, and Jina's the third.
        return _reply(dict.fromkeys(("error", "message", "detail"), message), status, headers)
    if request.scope["path"].startswith("/v1/"):
        return _reply(*openai.refusal(message, status, error), headers)
    return _reply({"error": message}, status, headers)


def _reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, which can also carry text that is not valid Unicode."""
    return Response(json.dumps(content), status, headers, "application/json")
