"""Recognises what `--data` names and hands it to the right reader."""

from __future__ import annotations

from pathlib import Path

from . import cifar
from .cache import cached_cifar10
from .dataset import Dataset
from .decode import check_size
from .digits import load_digits
from .errors import DataError, reason


def load(source: str, size: int = 32) -> Dataset:
    """Opens "cifar10", "digits" or a path, with the same order and split on every rank."""
    check_size(size)
    if source == "cifar10":
        return cifar.as_dataset(cached_cifar10()[1], size)
    if source == "digits":
        return load_digits(size)
    try:
        return cifar.as_dataset(cifar.read(Path(source)), size)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or source}: {reason(error)}.") from None
