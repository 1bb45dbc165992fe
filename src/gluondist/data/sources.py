"""Recognises what `--data` names and hands it to the right reader."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable
from pathlib import Path

from . import cifar
from .cache import cached_cifar10
from .collection import ROLES, Collection, as_dataset, role, split
from .dataset import Dataset
from .decode import ENDINGS, check_size
from .digits import load_digits
from .errors import DataError, reason
from .folders import is_hidden, look, read_folders
from .lists import LIST_ENDINGS, read_lists
from .records import Records

_TAR_ENDINGS = (".tar", ".gz", ".tgz", ".bz2", ".xz")
_CHOICES = (
    "Give cifar10, digits, a CIFAR-10 folder or archive, a folder that holds a folder of pictures "
    "for each class, a list of pictures and labels, or a pattern such as 'data/*.rec'."
)


def load(source: str, size: int = 32) -> Dataset:
    """Opens "cifar10", "digits", a path or a pattern, with the same order on every rank."""
    check_size(size)
    if source == "cifar10":
        return cifar.as_dataset(cached_cifar10()[1], size)
    if source == "digits":
        return load_digits(size)
    try:
        paths = _matches(source)
        if len(paths) == 1 and paths[0].is_dir():
            return _load_folder(paths[0], size)
        return _load_files(paths, size)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or source}: {reason(error)}.") from None


def _matches(source: str) -> list[Path]:
    # pathlib's glob takes no absolute pattern, and resolving links would change the names.
    pattern = os.path.expanduser(source)  # noqa: PTH111
    found = [pattern] if os.path.exists(pattern) else []  # noqa: PTH110
    found = found or [p for p in glob.glob(pattern, recursive=True) if _is_visible(p)]  # noqa: PTH207
    if not found:
        raise DataError(f"There is no data at {source!r}. {_CHOICES}")
    return sorted(Path(os.path.abspath(path)) for path in found)  # noqa: PTH100


def _is_visible(path: str) -> bool:
    return not is_hidden(Path(path).name)


def _load_folder(folder: Path, size: int) -> Dataset:
    if found := _find_cifar(folder):
        return cifar.as_dataset(cifar.read(found), size)
    folders, names = look(folder)
    if records := [folder / name for name in names if name.lower().endswith(".rec")]:
        return _load(folder, records, Records, size)

    parts = [inner for inner in folders if role(inner.name)]
    # Trains are a class in some data sets, so train/ is a part only if it holds classes itself.
    if any(role(part.name) == "train" and look(part)[0] for part in parts):
        if len(parts) == 1 and any(_has_pictures(inner) for inner in folders if inner not in parts):
            raise DataError(
                f"Cannot tell whether {parts[0]} is one class or the training set. "
                "If it is the training set, name it instead; if a class, rename it."
            )
        return _load(folder, parts, read_folders, size)
    lists = [folder / name for name in names if name.lower().endswith(LIST_ENDINGS)]
    if any(role(file.name) == "train" for file in lists):
        return _load(folder, [file for file in lists if role(file.name)], read_lists, size)
    # Unlabelled pictures in train/ and test/ are not two classes.
    plain = [part for part in parts if part.name.lower() in ROLES]
    if len(folders) > 1 and len(parts) < len(folders) and len(plain) < 2:
        return _load(folder, [folder], read_folders, size)
    lists = [file for file in lists if not file.name.lower().startswith(("readme", "licen"))]
    if len(lists) == 1:
        return _load(folder, lists, read_lists, size)
    if len(folders) == 1 and len(look(folders[0])[0]) > 1:  # unpacking often adds a level
        return _load_folder(folders[0], size)
    raise DataError(f"{folder} holds no data with two or more classes. {_CHOICES}")


def _has_pictures(folder: Path) -> bool:
    return any(name.lower().endswith(ENDINGS) for name in look(folder)[1])


def _find_cifar(folder: Path) -> Path | None:
    """In the folder itself, one level down, or where Gluon keeps it under ~/.mxnet."""
    for place in (folder, folder / "cifar10", folder / "datasets" / "cifar10"):
        for inner in (place, *(place / name for name in cifar.FOLDERS)):
            if cifar.holds_batches(inner):
                return inner
        for name in cifar.ARCHIVES:
            if (place / name).is_file():
                return place / name
    return None


def _load_files(paths: list[Path], size: int) -> Dataset:
    # "pets*" also matches the .idx and .lst files that im2rec leaves beside its .rec files.
    for endings, reader in ((".rec", Records), (LIST_ENDINGS, read_lists)):
        if files := [path for path in paths if path.name.lower().endswith(endings)]:
            return _load(Path(os.path.commonpath(files)), files, reader, size)
    first, name = paths[0], paths[0].name.lower()
    if name.removesuffix(".bin") in cifar.BATCHES:
        return cifar.as_dataset(cifar.read(first.parent), size)
    if len(paths) > 1:
        raise DataError(f"The pattern matches {first}, but no .rec file or list. {_CHOICES}")
    if name.endswith(_TAR_ENDINGS):
        return cifar.as_dataset(cifar.read(first), size)
    if name.endswith((".zip", ".7z", ".rar")):
        raise DataError(f"Unpack {first}, and name the folder.")
    if name.endswith((*ENDINGS, ".idx", ".xls", ".xlsx", ".json", ".npy", ".npz")):
        raise DataError(f"{first} is not a data set that can be read. {_CHOICES}")
    return _load(first, paths, read_lists, size)


def _load(
    source: Path, paths: list[Path], reader: Callable[[list[Path]], Collection], size: int
) -> Dataset:
    train, validation = split(paths)
    return as_dataset(source, reader(train), reader(validation) if validation else None, size)
