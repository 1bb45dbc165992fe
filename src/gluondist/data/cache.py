"""The data cache, and getting CIFAR-10 into it exactly once."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import cifar
from .errors import DataError, reason

ARCHIVE = cifar.ARCHIVES[0]
OFFICIAL = f"https://www.cs.toronto.edu/~kriz/{ARCHIVE}"
GLUON = (
    f"https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com/gluon/dataset/cifar10/{ARCHIVE}"
)
PUBLIC = (OFFICIAL, GLUON)
CHECKSUMS = (
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",  # the official archive
    "fab780a1e191a7eda0f345501ccd62d20f7ed891",  # Gluon packs it differently, and gives a SHA-1
)


def cache_folder() -> Path:
    """Where downloads are kept. The folder may not exist yet."""
    if chosen := os.environ.get("GLUONDIST_DATA"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gluondist"


def fetch_cifar10() -> Path:
    """The folder of CIFAR-10's binary batches, downloaded first if the cache lacks it."""
    return cached_cifar10()[0]


def cached_cifar10() -> tuple[Path, list[cifar.Batch]]:
    folder = cache_folder() / cifar.FOLDERS[0]
    try:
        # The folder appears whole or not at all, so a reader needs no lock and no right to write.
        if not _is_filled(folder):
            _fill(folder)
    except OSError as error:
        raise DataError(
            f"Cannot keep CIFAR-10 in {folder.parent}: {reason(error)}. "
            "Set GLUONDIST_DATA to a folder that you can write to, with 400 MB free."
        ) from None
    try:
        return folder, cifar.read_folder(folder)
    except DataError as error:
        raise DataError(f"{error} Delete {folder} to have it fetched again.") from None


def _is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _fill(folder: Path) -> None:
    cache = folder.parent
    supplied = [cache / name for name in (*cifar.FOLDERS[1:], *cifar.ARCHIVES)]
    supplied = [path for path in supplied if path.exists()]
    if not supplied and os.environ.get("GLUONDIST_OFFLINE", "").lower() not in ("", "0", "false"):
        raise _unavailable(cache, ["no download, because GLUONDIST_OFFLINE is set"])
    cache.mkdir(parents=True, exist_ok=True)
    with _lock(cache / ".cifar10.lock"):
        if not _is_filled(folder):  # another worker may have done it while this one waited
            _save(cifar.read(supplied[0]) if supplied else _download(cache), folder)


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """The system frees this lock when its holder dies, so it is never stale."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        print("Waiting for another process to fetch CIFAR-10", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _download(cache: Path) -> list[cifar.Batch]:
    import tempfile

    from .download import download

    urls, checksums = list(PUBLIC), list(CHECKSUMS)
    if mirror := os.environ.get("GLUONDIST_MIRROR"):
        urls = [f"{mirror.removesuffix(ARCHIVE).rstrip('/')}/{ARCHIVE}"]
        if own := os.environ.get("GLUONDIST_MIRROR_SHA256"):
            checksums = [own.strip().lower()]
    failures = []
    for url in urls:
        # A file with no name: even a killed process leaves nothing behind.
        with tempfile.TemporaryFile(dir=cache) as file:
            try:
                download(url, checksums, file)
                return cifar.read_archive(file, "the download")
            except DataError as error:
                failures.append(f"{url}: {error}")
    if mirror and "wrong checksum" in failures[0]:
        failures[0] += " (for an archive that you packed yourself, set GLUONDIST_MIRROR_SHA256)"
    raise _unavailable(cache, failures)


def _save(batches: list[cifar.Batch], folder: Path) -> None:
    import shutil

    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed here
    try:
        partial.mkdir()
        (partial / "batches.meta.txt").write_text("\n".join(cifar.CLASSES) + "\n")
        for name, batch in zip(cifar.BATCHES, batches, strict=True):
            with (partial / f"{name}.bin").open("wb") as file:
                file.write(batch.records.data)
                file.flush()
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _unavailable(cache: Path, failures: list[str]) -> DataError:
    tried = "".join(f"  {line}\n" for line in [f"{cache / cifar.FOLDERS[0]}: not there", *failures])
    return DataError(
        f"Cannot get CIFAR-10. Tried:\n{tried}"
        f"To supply it by hand, download {OFFICIAL}\n"
        f"and put it in {cache}, or name it with --data PATH.\n"
        "To train with no download, use --data digits."
    )
