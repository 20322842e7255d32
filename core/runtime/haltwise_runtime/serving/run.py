"""Listens, until the process is told to stop."""

import gc
import ipaddress
import json
import socket
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from haltwise_runtime.errors import HaltwiseError, import_extra, notice
from haltwise_runtime.pipeline import Pipeline
from haltwise_runtime.serving.settings import Settings

_SHUTDOWN_SECONDS = 30


def serve(arguments: Namespace, load: Callable[[], Pipeline]) -> None:
    settings = Settings(**{name: getattr(arguments, name) for name in vars(Settings())})
    with listen(settings) as listener:
        server, (host, port, *_) = make_server(model := load(), settings), listener.getsockname()
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        also = " and OpenAI's audio API under /v1" * model.task._transcribes + " and /rerank" * model.task._ranks
        line = f"Serving {arguments.model} at {url}, with POST /predict{also}. Ctrl-C stops it."
        print(json.dumps({"url": url}) if arguments.json else line, flush=True)
        gc.freeze()  # Or a collection would go through all of the libraries' objects, and hold every request up.
        server.run([listener])


def listen(settings: Settings) -> socket.socket:
    """Before the model is loaded, so that a port that is taken is told at once."""
    for module in ("fastapi", "uvicorn", "python_multipart", "prometheus_client"):
        import_extra(module, "serve")
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise HaltwiseError(
            f"cannot listen on {settings.host}:{settings.port}: {cause}. Change --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms for an acknowledgement.
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        notice("other machines can reach this server, and it asks for no password. Put it behind a proxy that does.")
    return listener


def make_server(model: Pipeline, settings: Settings) -> Any:
    """A uvicorn server, to be run on the listener."""
    import uvicorn

    from haltwise_runtime.serving.app import make_app
    from haltwise_runtime.serving.service import Service

    service = Service(model, settings)
    options: dict[str, Any] = {"log_level": "error", "access_log": False, "proxy_headers": False, "ws": "none"}
    return uvicorn.Server(uvicorn.Config(make_app(service), timeout_graceful_shutdown=_SHUTDOWN_SECONDS, **options))
