"""The routes."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from haltwise_runtime.errors import HaltwiseError, describe
from haltwise_runtime.serving.batching import DepthWise
from haltwise_runtime.serving.service import Service
from haltwise_runtime.serving.worker import Worker

_ROUTES = "the routes are POST /predict, GET /health and GET /metrics."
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
        arrived = time.monotonic()
        try:
            reply = _reply(await service.answer(request))
        except ClientDisconnect:
            reply = _reply({"error": "the client has gone."}, _GONE)
        except asyncio.CancelledError:
            reply = _reply({"error": "the server is stopping. Try again shortly."}, 503, {"Retry-After": "1"})
        except HTTPException as error:
            reply = await refuse(request, error)
        except HaltwiseError as error:
            reply = _reply({"error": str(error)}, 422)
        except Exception as error:
            print(f"error: {describe(error)}", file=sys.stderr, flush=True)
            reply = _reply({"error": "the server failed on this request. Its log has the cause."}, 500)
        service.metrics.requests.labels(reply.status_code).inc()
        service.metrics.seconds.observe(time.monotonic() - arrived)
        return reply

    app.add_route("/predict", predict, ["POST"])  # It reads its own body, so FastAPI's solver would only cost time.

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
    async def refuse(_: Request, error: HTTPException) -> Response:
        cause = _ROUTES if error.status_code in (404, 405) else error.detail
        return _reply({"error": cause}, error.status_code, error.headers)

    return app


def _reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, which can also carry text that is not valid Unicode."""
    return Response(json.dumps(content), status, headers, "application/json")
