"""Starting the service."""

import gc
import logging
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from chartfuse.methods.factory import load
from chartfuse.methods.saving import hash_model
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.extras import require_extra
from chartfuse.runtime.progress import log
from chartfuse.runtime.settings import Overrides
from chartfuse.server.responses import ModelVersion
from chartfuse.server.scoring import BatchScorer
from chartfuse.server.settings import TOKEN_VARIABLE, ServiceSettings, format_url_host
from chartfuse.study.scoring_inputs import ModelSource, get_fitted_model

if TYPE_CHECKING:
    import uvicorn

_SHUTDOWN_TIMEOUT_SECONDS = 30


def serve(model: ModelSource, *, overrides: Overrides | None = None, **settings: Any) -> None:
    """Serve `model`, a saved model's directory or a fitted one, over HTTP, until interrupted.

    `overrides` sets keys of the model, as `--set` does. `settings` takes these keywords. `host` and
    `port` are the address to listen on, by default 127.0.0.1 and 8000. `token` is the bearer token
    that clients must send; it defaults to the environment variable CHARTFUSE_TOKEN, and any host
    other than loopback requires one. `allow_hosts` lists additional host names of the service.
    `max_body_mb` limits the size of a request, and `max_queue` the number of pending requests.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    service_settings = ServiceSettings.parse({"token": token, **settings}, "serve")
    with bind_socket(service_settings) as server_socket, ExitStack() as exit_stack:
        if not isinstance(model, str | os.PathLike):
            directory = Path(exit_stack.enter_context(TemporaryDirectory()), "model")
            get_fitted_model(model).save(directory, hashes=False)
            model = directory
        server = create_server(Path(model), service_settings, overrides)
        gc.freeze()  # Otherwise each full collection scans the libraries' objects mid-request.
        server_socket.listen()
        log.info(
            "Serving on http://%s:%d",
            format_url_host(service_settings.host),
            server_socket.getsockname()[1],
        )
        # Progress messages would describe each request, and may name its encounter.
        exit_stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        with suppress(KeyboardInterrupt):  # uvicorn re-raises it after the pending requests.
            server.run([server_socket])


def create_server(
    model_directory: Path, settings: ServiceSettings, overrides: Overrides | None = None
) -> uvicorn.Server:
    """Return a server with `settings` for the model in `model_directory`, with `overrides`.

    The model and its pretrained models are already loaded.
    """
    with require_extra("serve"):
        import uvicorn

        from chartfuse.server.app import create_app

    scorer = BatchScorer(load(model_directory, overrides=overrides))
    scorer.warm_up()
    model_version = ModelVersion(name=scorer.model.name, version=hash_model(model_directory))
    config = uvicorn.Config(
        create_app(scorer, model_version, settings),
        access_log=False,  # A URL can contain an encounter's id.
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def bind_socket(settings: ServiceSettings) -> socket.socket:
    """Return a socket bound to the address in `settings`, which does not listen yet.

    It is bound before the models load, so that a port in use is reported immediately.
    """
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio sends small replies without delay only if the protocol is named.
    server_socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        server_socket.bind((settings.host, settings.port))
    except OSError as error:
        server_socket.close()
        raise InputError(
            f"The service cannot listen on {format_url_host(settings.host)}:{settings.port}: "
            f"{error.strerror}. Choose another --port or --host."
        ) from None
    return server_socket
