"""Downloads one file, and believes it only if its checksum is right."""

from __future__ import annotations

import hashlib
import http.client
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from ..bars import bar_if_watched
from .cifar import LARGEST_ARCHIVE
from .errors import DataError, reason

TIMEOUT = 15.0  # seconds
SLOWEST = 10_000  # bytes a second; a server that trickles would never trip the time-out
LINE_EVERY = 10.0  # seconds


def download(url: str, checksums: Sequence[str], file: IO[bytes]) -> None:
    """Writes `url` to `file`. One of `checksums`, SHA-256 or SHA-1, must match."""
    sha256, sha1 = hashlib.sha256(), hashlib.sha1(usedforsecurity=False)
    for chunk in _chunks(url):
        sha256.update(chunk)
        sha1.update(chunk)
        file.write(chunk)
    if sha256.hexdigest() not in checksums and sha1.hexdigest() not in checksums:
        raise DataError(f"wrong checksum: the file's SHA-256 is {sha256.hexdigest()}")


def _chunks(url: str) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
            yield from _body(response, url)
    except urllib.error.HTTPError as error:
        error.close()
        raise DataError(f"the server answered {error.code} {error.reason}") from None
    except http.client.IncompleteRead:
        raise DataError("the connection was cut") from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)  # urllib wraps the errors of connecting
        if isinstance(cause, TimeoutError):
            raise DataError(f"timed out: nothing came for {TIMEOUT:g} seconds") from None
        raise DataError(reason(cause) if isinstance(cause, Exception) else str(cause)) from None


def _body(response: http.client.HTTPResponse, url: str) -> Iterator[bytes]:
    total = int(response.headers.get("Content-Length") or 0)
    received = received_before = 0
    since = time.monotonic()
    with _progress(url, total) as advance:
        while chunk := response.read1(1 << 18):  # unlike read, returns what has come so far
            if not received and chunk.lstrip().startswith(b"<"):
                raise DataError("the server sent an HTML page, not the archive")
            received += len(chunk)
            if max(received, total) > LARGEST_ARCHIVE:
                raise DataError(f"the file is larger than the limit of {LARGEST_ARCHIVE:,} bytes")
            if (elapsed := time.monotonic() - since) > 2 * TIMEOUT:
                if received - received_before < SLOWEST * elapsed:
                    raise DataError(f"too slow: under {SLOWEST // 1000} kB a second")
                since, received_before = time.monotonic(), received
            advance(received)
            yield chunk
    if received < total:
        raise DataError(f"the connection was cut after {received:,} of {total:,} bytes")


@contextmanager
def _progress(url: str, total: int) -> Iterator[Callable[[int], object]]:
    """A bar on a terminal, and a line now and then in a log."""
    print(f"Downloading {url}", file=sys.stderr, flush=True)
    bar = bar_if_watched(total=total or None, unit="B", unit_scale=True)
    if bar is not None:
        with bar:
            yield lambda received: bar.update(received - bar.n)
        return

    last = time.monotonic()

    def report(received: int) -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_EVERY:
            last = time.monotonic()
            of = f" of {total / 1e6:.0f}" if total else ""
            print(f"Downloaded {received / 1e6:.0f}{of} MB", file=sys.stderr, flush=True)

    yield report
