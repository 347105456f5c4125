"""Serves an application on a thread of its own."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI


@contextmanager
def serving(app: FastAPI, listener: socket.socket, tls: ssl.SSLContext | None) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="on",
        ws="none",
        timeout_graceful_shutdown=5,
    )
    config.load()
    config.ssl = tls  # Our own context, so that a renewed certificate needs no restart.
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],), name="http")).start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
