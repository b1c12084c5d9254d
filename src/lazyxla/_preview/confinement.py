"""Stops the ways of saving that `redirection.py` cannot redirect: native code, child processes and the network."""

import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

# Linux's Landlock, for which Python has no module. The calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_FOR_A_FOLDER = 1
_SET_NO_NEW_PRIVILEGES = 38
#: Writing, removing and making files of each kind. Version 2 adds moves between folders, and version 3 truncation.
_CHANGES_BY_VERSION = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}


def allow_writes_only_in(folders: Iterable[Path]) -> bool:
    """Binds this thread, and the threads and processes that it starts, for good. False if the system cannot."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)))

    if (version := call(_CREATE_RULESET, None, 0, _ASK_VERSION)) < 1:
        return False
    changes = _CHANGES_BY_VERSION[min(version, 3)]
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", changes), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        call(_ADD_RULE, ruleset, _RULE_FOR_A_FOLDER, struct.pack("=Qi", changes, descriptor), 0)
        os.close(descriptor)
    libc.prctl(*map(ctypes.c_ulong, (_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    is_bound = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_bound


def refuse_new_connections() -> None:
    """Keeps Python from uploading a checkpoint, or logging a loss of zero to a server."""

    def refuse(event: str, arguments: tuple[socket.socket, ...]) -> None:
        if event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
            raise PermissionError("A preview opens no connection after its first read, which returned zeros")

    sys.addaudithook(refuse)
    # Hugging Face would try again for minutes before it looked in its cache.
    os.environ["HF_HUB_OFFLINE"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):
        vars(constants)["HF_HUB_OFFLINE"] = True
