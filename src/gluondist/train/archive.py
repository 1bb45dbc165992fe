"""The checkpoint format: JSON and NumPy arrays in a zip file. Nothing in it is code."""

from __future__ import annotations

import io
import json
import zipfile
from typing import Any

import numpy as np

FORMAT_VERSION = 1


class Damaged(Exception):
    """The bytes are not a whole archive."""


def pack(state: Any) -> bytes:
    """`state` is what JSON can hold, with NumPy arrays anywhere in it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:

        def store(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray):
                raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
            return {"$array": name}

        archive.writestr("state.json", json.dumps(state, default=store))
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    """The zip's checksums cover every byte that is used."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:

            def load(entry: dict[str, Any]) -> Any:
                if entry.keys() != {"$array"}:
                    return entry
                return np.load(io.BytesIO(archive.read(entry["$array"])), allow_pickle=False)

            return json.loads(archive.read("state.json"), object_hook=load)
    except Exception as error:  # zipfile has many ways to trip over a damaged header
        raise Damaged(str(error) or type(error).__name__) from None
