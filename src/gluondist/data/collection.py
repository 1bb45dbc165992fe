"""The user's own pictures. Only their places and labels are kept in memory."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from array import array
from pathlib import Path

from .dataset import Dataset, Integers, Pictures, assemble, hold_out
from .decode import Pixels, read_picture
from .errors import DataError
from .labels import Labels

SAMPLED_BYTES = 1 << 16
ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Collection(ABC):
    """Where each picture is, and its label as written."""

    def __init__(self) -> None:
        self.labels = Labels()

    @abstractmethod
    def read(self, index: int, size: int) -> Pixels: ...

    @abstractmethod
    def stored(self, index: int) -> bytes: ...

    def listing(self) -> bytes:
        """A digest of the pictures' names, if they have any."""
        return b""


class Files(Collection):
    """A file for each picture. The paths share one buffer: a `Path` each takes far more memory."""

    def __init__(self) -> None:
        super().__init__()
        self._paths = bytearray()
        self._ends = array("q", [0])
        self._names = hashlib.sha256()

    def add(self, path: str, label: str, where: str) -> None:
        self._paths += os.fsencode(path)
        self._ends.append(len(self._paths))
        self._names.update(composed(path.rpartition("/")[2]).encode() + b"/")
        self.labels.add(label, where)

    def read(self, index: int, size: int) -> Pixels:
        return read_picture(self._path(index), size)

    def stored(self, index: int) -> bytes:
        with self._path(index).open("rb") as file:
            return file.read(SAMPLED_BYTES)

    def listing(self) -> bytes:
        return self._names.digest()

    def _path(self, index: int) -> Path:
        return Path(os.fsdecode(bytes(self._paths[self._ends[index] : self._ends[index + 1]])))


class _Streamed(Pictures):
    def __init__(self, collection: Collection, labels: Integers, size: int) -> None:
        super().__init__(labels, size)
        self._collection = collection

    def picture(self, index: int) -> Pixels:
        return self._collection.read(range(len(self))[index], self.size)

    def stored(self, index: int) -> bytes:
        return self._collection.stored(index)


def as_dataset(
    source: Path, train: Collection, validation: Collection | None, size: int
) -> Dataset:
    """With no validation pictures given, some of `train` are held out."""
    classes = train.labels.classes(str(source))
    pictures = _Streamed(train, train.labels.numbers(classes), size)
    if validation is None:
        parts = hold_out(pictures, str(source))
        return assemble(source.name, classes, *parts, listing=train.listing())
    held = _Streamed(validation, validation.labels.numbers(classes), size)
    listing = train.listing() + validation.listing()
    return assemble(source.name, classes, pictures, held, listing=listing)


def role(name: str) -> str | None:
    """Which of train, val and test a word of the name says. The last such word counts."""
    words = re.findall("[a-z]+", name.lower())
    return next((ROLES[word] for word in reversed(words) if word in ROLES), None)


def split(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Files or folders for training and for validation. "test" serves if there is no "val"."""
    if len(paths) == 1:
        return paths, []
    # Only where the paths differ: "train/0.rec" and "val/0.rec" may both lie under "test/".
    common = os.path.commonpath(paths)
    by_role: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
    for path in paths:
        by_role[role(str(path.relative_to(common))) or "train"].append(path)
    if not by_role["train"]:
        raise DataError(f"Nothing to train on: {paths[0]} and the rest are named val or test.")
    return by_role["train"], by_role["val"] or by_role["test"]


def composed(name: str) -> str:
    """A file's name, the same in any locale and whether or not macOS split its accents off."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
