"""Runs Python source as `python -c` does, in a fork of a process that has already imported torch and JAX.

Those imports are most of a small program's time. The server has not imported lazyxla, and has used neither library. The
fork server of `multiprocessing` will not do, because its children end without the exit handlers that tests look at.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def run(source, environment, timeout):
    """Like `subprocess.run`. A variable that Python, torch or JAX reads at its import has no effect."""
    server = _server(environment["PYTHONPATH"])
    with tempfile.TemporaryDirectory() as folder:
        outputs = [os.path.join(folder, name) for name in ("stdout", "stderr")]
        print(json.dumps([source, environment, os.getcwd(), outputs, timeout]), file=server.stdin, flush=True)
        status = json.loads(server.stdout.readline())
        stdout, stderr = (Path(path).read_text() for path in outputs)
    if status is None:
        raise subprocess.TimeoutExpired(source, timeout, stdout, stderr)
    return subprocess.CompletedProcess(source, status, stdout, stderr)


@functools.cache
def _server(python_path):
    command = [sys.executable, "-c", "exec(__import__('fork_server').serve())"]
    environment, pipe = os.environ | {"PYTHONPATH": python_path}, subprocess.PIPE
    server = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.communicate)
    return server


def serve():
    """Returns only in a child, with the source that the child is to run as `__main__`."""
    gc.disable()
    for library in "torch", "jax":
        importlib.import_module(library)
    gc.freeze()  # Or each child's collections would walk, and so copy, the server's memory.
    gc.enable()
    for line in sys.stdin:
        source, environment, folder, outputs, timeout = json.loads(line)
        if (pid := os.fork()) == 0:
            _become_the_program(environment, folder, outputs)
            return source
        print(json.dumps(_wait(psutil.Process(pid), timeout)), flush=True)
    os._exit(0)


def _become_the_program(environment, folder, outputs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    del sys.modules[__name__]
    for descriptor, (path, mode) in enumerate(zip([os.devnull, *outputs], "raa")):
        with open(path, mode) as file:
            os.dup2(file.fileno(), descriptor)


def _wait(child, timeout):
    """The child's exit status, or None if it ran out of time."""
    try:
        return child.wait(timeout)
    except psutil.TimeoutExpired:
        child.kill()
        child.wait()
        return None
