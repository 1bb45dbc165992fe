"""Turns a picture of any size and mode into the array that a network takes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .errors import DataError, reason

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]

# Pillow opens many more, some by running other programs, so name the ones that we mean.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".tif", ".tiff", ".webp"),
)
MOST_PIXELS = 64_000_000
LARGEST_SIZE = 1024


def check_size(size: int) -> None:
    if not 1 <= size <= LARGEST_SIZE:
        raise DataError(f"The picture size must be from 1 to {LARGEST_SIZE}, not {size}.")


def read_picture(path: str | os.PathLike[str], size: int) -> Pixels:
    """The picture scaled on its shorter side and centre-cropped: RGB, (3, size, size)."""
    check_size(size)
    try:
        with Path(path).open("rb") as file:
            return decode(file, size, str(path))
    except OSError as error:
        raise DataError(f"Cannot read the picture {path}: {reason(error)}.") from None


def decode(file: IO[bytes], size: int, where: str) -> Pixels:
    """As `read_picture`, for an open file that errors call `where`."""
    from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

    ImageFile.LOAD_TRUNCATED_IMAGES = False  # importing GluonCV turns it on, for everybody

    too_large = f"it has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down"
    try:
        image = Image.open(file, formats=FORMATS)  # reads only the header
        if image.width * image.height <= MOST_PIXELS:
            image.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a smaller scale
            ImageOps.exif_transpose(image, in_place=True)  # cameras store portraits on their side
            return _fit(_as_rgb(image), size)
        problem = too_large
    except Image.DecompressionBombError:
        problem = too_large
    except UnidentifiedImageError:
        problem = f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        problem = reason(error)
    raise DataError(f"Cannot read the picture {where}: {problem}.")


def resize(pixels: Pixels, size: int) -> Pixels:
    """Scales a (3, height, width) array as `read_picture` scales a file."""
    if pixels.shape == (3, size, size):
        return pixels
    from PIL import Image

    return _fit(Image.fromarray(pixels.transpose(1, 2, 0)), size)


def _as_rgb(image: Image) -> Image:
    import PIL.Image

    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers. Save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white, not scale
        image = PIL.Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # On white, as a viewer shows it: the colours under transparent pixels are arbitrary.
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _fit(image: Image, size: int) -> Pixels:
    from PIL import Image, ImageOps

    square = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return np.asarray(square).transpose(2, 0, 1).copy()
