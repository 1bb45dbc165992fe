"""Where a job's nodes meet, and the private files that tell them so."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...cluster import network
from ...cluster.description import ClusterError
from ..options import Options


@dataclass(frozen=True)
class Meeting:
    host: str  # the coordinator's name or address
    port: int
    secret: str
    job: str  # not secret: it keeps a node from joining the wrong job

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def own_address(options: Options, towards: str | None = None) -> str:
    """This machine's address, for peers of which we know one name at most."""
    preferred = network.resolve(socket.gethostname())
    if peer := towards and network.resolve(towards):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 1))  # sends nothing; it only asks for the route
            preferred = probe.getsockname()[0]
    available = network.interfaces()
    with contextlib.suppress(ClusterError):  # a login node may lack the job's network
        return network.choose_address(available, options.interface, options.ip, preferred)
    return network.choose_address(available, preferred=preferred)


def write_private(path: Path, content: Any) -> None:
    """As JSON that only this user can read, and that appears all at once."""
    unfinished = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        with open(unfinished, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump(content, file)
        unfinished.replace(path)
    except OSError as error:
        raise ClusterError(f"cannot write {path} for the other nodes: {error.strerror}") from None


def read_private(path: Path) -> Any:
    """Raises OSError unless the file is there, and is this user's own."""
    next(path.parent.iterdir(), None)  # makes NFS forget that the file was missing
    with path.open() as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise OSError(f"{path} belongs to another user")
        return json.load(file)
