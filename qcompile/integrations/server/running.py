"""Puts the server together, and runs it until it is told to stop."""

import signal
import socket
import sys
from typing import Any

import jinja2
import transformers
import uvicorn
from fastapi.responses import JSONResponse

from ...config import Config

try:
    from transformers.cli.serving.chat_completion import ChatCompletionHandler
    from transformers.cli.serving.completion import CompletionHandler
    from transformers.cli.serving.response import ResponseHandler
    from transformers.cli.serving.server import build_server
    from transformers.cli.serving.systemone import SystemOneHandler
    from transformers.cli.serving.transcription import TranscriptionHandler
    from transformers.cli.serving.utils import GenerationState, freeze_garbage_collector

    from .client import OneModel
    from .engine import Loader
except ImportError as error:
    raise ImportError(
        f"qcompile serve needs the server of transformers 5.27, but {transformers.__version__} "
        f"has another: {error}"
    ) from error

_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, jinja2.TemplateError)
"""What the handlers raise as they read a body of the wrong shape. The engine's are others."""
_ADMINISTRATION = ("/load_model", "/reset")
_SECONDS_TO_FINISH = 10
"""For the requests under way, after SIGTERM."""


def serve(name: str, host: str, port: int, options: dict[str, Any]) -> None:
    """Listens only once the model is warm."""
    limit = Config(**options).for_device("cpu").max_model_len
    state = GenerationState(continuous_batching=True, max_model_len=limit)
    with _bound(host, port) as listener:
        # uvicorn raises the signal again once it has stopped.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: sys.exit(0))
        models = OneModel(Loader(name, options), state, force_model=name)

        async def stop_without_engine() -> None:
            server.should_exit |= models.is_dead

        config = uvicorn.Config(
            _application(models, state),
            callback_notify=stop_without_engine,
            timeout_notify=1,
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = uvicorn.Server(config)
        freeze_garbage_collector()
        address = f"[{host}]" if ":" in host else host
        listener.listen()
        print(f"Serving {name} at http://{address}:{listener.getsockname()[1]}/v1", flush=True)
        server.run([listener])
    if models.is_dead:
        raise OSError("the model's process has died; its error is above")


def _bound(host: str, port: int) -> socket.socket:
    """A port that is taken should not wait for the model."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    # asyncio sends a token without delay only on a socket that names its protocol.
    listener = socket.socket(family, kind, socket.IPPROTO_TCP)
    # On Windows this would also bind a port on which another server listens.
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def _application(models: Any, state: Any) -> Any:
    app = build_server(
        models,
        ChatCompletionHandler(models, state),
        CompletionHandler(models, state),
        ResponseHandler(models, state),
        TranscriptionHandler(models),
        SystemOneHandler(model_manager=models, generation_state=state),
    )
    routes = app.router.routes
    routes[:] = [route for route in routes if getattr(route, "path", None) not in _ADMINISTRATION]
    for kind in (ValueError, *_MALFORMED):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(_: Any, error: Exception) -> JSONResponse:
    """In the form of OpenAI's errors."""
    message = str(error)
    if not isinstance(error, ValueError):
        message = f"The request is malformed ({type(error).__name__}: {error})"
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, 400)
