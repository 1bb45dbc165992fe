"""Text files that give a picture's path and its label on each line, MXNet's .lst among them."""

from __future__ import annotations

import codecs
import os
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from .collection import Files, role
from .columns import cells, find_columns
from .errors import DataError
from .folders import look
from .labels import class_name

LIST_ENDINGS = (".lst", ".txt", ".csv", ".tsv", ".list")
FIRST_LINES = 200
LONGEST_LINE = 10_000


def read_lists(lists: list[Path]) -> Files:
    files = Files()
    for file in lists:
        _read_list(file, files)
    return files


def _read_list(file: Path, files: Files) -> None:
    lines = _lines(file)
    first = list(islice(lines, FIRST_LINES))
    columns = find_columns(first, file)
    rows = [cells(line, columns.separator) for line in first[columns.skip :]]
    root = str(_root(file, [row[columns.path] for row in rows if len(row) > columns.path][:10]))

    for number, line in islice(enumerate(chain(first, lines), 1), columns.skip, None):
        row, where = cells(line, columns.separator), f"{file}, line {number}"
        if not row or row == columns.header:  # joining two lists repeats the header
            continue
        row += [""] * (columns.count - len(row))
        written = row[columns.path]
        path = _find(root, written)
        if path is None and line.lstrip().startswith("#"):
            continue
        if len(row) > columns.count:
            raise DataError(
                f"{where}: {len(row)} columns, where other lines have {columns.count}. "
                f"Put a value that holds {columns.separator!r} in double quotes."
            )
        if path is None:
            raise DataError(f"{where}: there is no picture {written!r} (looked from {root}).")
        files.add(path, class_name(row[columns.label], where), where)


def _lines(file: Path) -> Iterator[str]:
    with file.open(encoding=_encoding(file), errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
            if "\0" in line or len(line) == LONGEST_LINE:
                raise DataError(
                    f"{file}, line {number}: this is not a list of pictures. "
                    f"A list is text, in lines of under {LONGEST_LINE:,} characters."
                )
            yield line.lstrip("\ufeff").rstrip("\x1a")  # a joined file's mark; DOS's end of file


def _encoding(file: Path) -> str:
    """UTF-8, or what Windows programs write: UTF-16 with a mark, or the Western code page."""
    with file.open("rb") as content:
        chunk = content.read(1 << 20)
        if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while chunk and b"\0" not in chunk:
                decoder.decode(chunk)
                chunk = content.read(1 << 20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8"


def _root(file: Path, paths: list[str]) -> Path:
    """Where relative paths start. im2rec leaves its picture folder out of them, so look for it."""

    def fits(folder: Path) -> bool:
        return any(_find(str(folder), path) for path in paths)

    if fits(file.parent):
        return file.parent
    beside = [folder for folder in look(file.parent)[0] if fits(folder)]
    if len(beside) > 1:  # train.lst goes with train/
        alike = [
            f for f in beside if f.name == file.stem or role(f.name) == (role(file.stem) or "")
        ]
        if len(alike) != 1:
            raise DataError(
                f"{file}: its pictures could be those in {beside[0]} or in {beside[1]}. "
                "Move the list into the right folder."
            )
        return alike[0]
    return next(filter(fits, [*beside, Path.cwd()]), file.parent)


def _find(root: str, written: str) -> str | None:
    """The file meant, allowing for Windows' backslashes and macOS's way with accents."""
    # Strings, not Paths: this runs for every line, and pathlib would take most of the time.
    path = written if written.startswith("/") else f"{root}/{written}"
    if os.path.isfile(path):  # noqa: PTH113
        return path
    slashed = written.replace("\\", "/")
    spellings = (slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    # By way of bytes: names on disk are UTF-8 even where the locale is not.
    paths = (str(Path(root, os.fsdecode(spelling.encode()))) for spelling in spellings)
    return next(filter(os.path.isfile, paths), None)
