"""Traces for TensorBoard, XProf and Perfetto, made by JAX's profiler."""

import contextlib
import http.client
import io
import json
import shutil
import tempfile
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from os import PathLike

import jax

from lazyxla._backend import topology
from lazyxla._engine.engine import engine

__all__ = ["Server", "annotate", "capture", "start_trace", "stop_trace"]

_LONGEST_CAPTURE_MS = 600_000


def start_trace(folder: str | PathLike[str], host_level: int = 2, device_level: int = 1) -> None:
    """Records the programs and annotations from now on. The levels are those of JAX's tracers."""
    engine.start()
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level, options.python_tracer_level = host_level, 0
    if device_level != 1:
        options.advanced_configuration = {"device_tracer_level": device_level}
    jax.profiler.start_trace(str(folder), profiler_options=options)


def stop_trace() -> None:
    """Waits for the programs that have been launched, and writes the trace."""
    engine.runs.wait()
    jax.profiler.stop_trace()


class annotate(contextlib.ContextDecorator):
    """Names a span of the host's time in the trace. With `step_num`, it marks a step."""

    def __init__(self, name: str, **details: object) -> None:
        self._name, self._details = name, details
        self._open: list[jax.profiler.TraceAnnotation] = []

    def __enter__(self) -> None:
        kind = jax.profiler.StepTraceAnnotation if "step_num" in self._details else jax.profiler.TraceAnnotation
        self._open.append(kind(self._name, **self._details))
        self._open[-1].__enter__()

    def __exit__(self, *error: object) -> None:
        self._open.pop().__exit__(*error)

    def _recreate_cm(self) -> "annotate":
        """Each call of a decorated function has its own span, as threads may overlap."""
        return annotate(self._name, **self._details)


class _Handler(BaseHTTPRequestHandler):
    """Answers a request from `capture` with a trace, as a zip file."""

    timeout = 10

    def do_POST(self) -> None:
        try:
            # A web page cannot send this type to another origin unasked.
            if self.headers["Content-Type"] != "application/json" or "Origin" in self.headers:
                raise ValueError("expected a request from lazyxla.profiler.capture")
            request = json.loads(self.rfile.read(min(int(self.headers["Content-Length"]), 1024)))
            milliseconds, host_level, device_level = map(int, request)
            if not 0 < milliseconds <= _LONGEST_CAPTURE_MS:
                raise ValueError(f"a capture lasts from 1 to {_LONGEST_CAPTURE_MS} ms")
            status, body = 200, _captured(milliseconds, host_level, device_level)
        except (ValueError, TypeError, RuntimeError) as error:
            status, body = 400, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/octet-stream")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Requests are not logged into the program's output."""


def _captured(milliseconds: int, host_level: int, device_level: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        start_trace(f"{folder}/trace", host_level, device_level)
        time.sleep(milliseconds / 1000)
        jax.profiler.stop_trace()
        with open(shutil.make_archive(f"{folder}/packed", "zip", f"{folder}/trace"), "rb") as archive:
            return archive.read()


class Server:
    """Lets `capture` take a trace of this process while it runs. Port 0 takes a free one.

    JAX's own server, which TensorBoard can call, listens on every interface. `jax.profiler.start_server` starts it.
    """

    def __init__(self, port: int, host: str = topology.LOOPBACK) -> None:
        self._server = HTTPServer((host, port), _Handler)
        self.host, self.port = self._server.server_address[:2]
        threading.Thread(target=self._server.serve_forever, name="lazyxla-profiler", daemon=True).start()

    def close(self) -> None:
        """Stops listening, and frees the port."""
        self._server.shutdown()
        self._server.server_close()


def capture(
    address: str,
    folder: str | PathLike[str],
    duration_ms: int = 1000,
    host_level: int = 2,
    device_level: int = 1,
    timeout_s: float = 120,
) -> None:
    """Writes to `folder` a trace of the process whose `Server` is at "host:port"."""
    connection = http.client.HTTPConnection(address, timeout=duration_ms / 1000 + timeout_s)
    with contextlib.closing(connection):
        request = json.dumps([duration_ms, host_level, device_level])
        connection.request("POST", "/", request, {"Content-Type": "application/json"})
        response = connection.getresponse()
        body = response.read()
    if response.status != 200:
        raise RuntimeError(f"The process at {address} could not be traced: {body.decode(errors='replace')}")
    zipfile.ZipFile(io.BytesIO(body)).extractall(folder)
