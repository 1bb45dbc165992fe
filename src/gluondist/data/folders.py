"""Pictures in a folder for each class."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from .collection import Files, composed
from .decode import ENDINGS
from .errors import DataError

_SYSTEM = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
# Pictures that we cannot decode. Skipping them would quietly train on part of the data.
OTHER_ENDINGS = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm", ".cr2", ".nef", ".dng")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in (*_SYSTEM, "lost+found")


def look(folder: Path) -> tuple[list[Path], list[str]]:
    """The visible subfolders and the visible files' names, in an order that all hosts share."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_hidden(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    return [folder / name for name in sorted(folders, key=composed)], sorted(files, key=composed)


def read_folders(parents: list[Path]) -> Files:
    """Each subfolder of each parent is a class."""
    files = Files()
    for parent in parents:
        classes = look(parent)[0]
        if not classes:
            raise DataError(
                f"{parent} has no folder for each class, so its pictures have no labels. "
                "Sort them into classes, or name only the training folder."
            )
        for folder in classes:
            label, where, empty = composed(folder.name), str(folder), True
            for path in _pictures(folder, ()):
                files.add(path, label, where)
                empty = False
            if empty:
                raise DataError(f"The class {folder} is empty. Add pictures, or remove the folder.")
    return files


def _pictures(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that is being read
        return
    folders, names = look(folder)
    for name in names:
        if name.lower().endswith(ENDINGS):
            yield f"{folder}/{name}"
        elif name.lower().endswith(OTHER_ENDINGS):
            raise DataError(f"Cannot read the picture {folder / name}: convert it to JPEG or PNG.")
    for inner in folders:
        yield from _pictures(inner, (*above, real))
