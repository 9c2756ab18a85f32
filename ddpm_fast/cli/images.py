"""Finding, reading and encoding images."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.cli.options import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage
    from PIL.ImageFile import ImageFile

# Pillow registers these suffixes, but doesn't decode them as raster images.
_NON_IMAGE_SUFFIXES = {".h5", ".hdf", ".mpg", ".mpeg", ".grib", ".bufr", ".ps", ".eps", ".emf", ".wmf"}
# Image formats that Pillow may not support. They are included, so that they cause an error instead of being skipped.
_EXTRA_IMAGE_SUFFIXES = {".avif", ".heic", ".heif", ".jxl", ".mpo", ".dng", ".exr", ".dcm"}


def find_images(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The given files and the images under the given directories, without duplicates; and the skipped entries."""
    from PIL import Image

    readable_suffixes = {
        suffix for suffix, image_format in Image.registered_extensions().items() if image_format in Image.OPEN
    }
    suffixes = (readable_suffixes - _NON_IMAGE_SUFFIXES) | _EXTRA_IMAGE_SUFFIXES
    found: dict[Path, Path] = {}
    skipped: list[Path] = []
    visited: set[Path] = set()
    try:
        for path in paths:
            if not path.exists():
                raise UsageError(f"{path} doesn't exist")
            for file in _walk_directory(path, visited) if path.is_dir() else [path]:
                if file == path or (file.suffix.lower() in suffixes and not _is_hidden(file) and file.is_file()):
                    found.setdefault(file.resolve(), file)
                else:
                    skipped.append(file)
    except OSError as error:
        raise UsageError(f"can't search {error.filename}: {error.strerror}") from error
    return list(found.values()), skipped


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield files in sorted order, following symlinks. A hidden directory is yielded but not entered."""
    resolved = directory.resolve()
    if resolved in visited:
        return
    visited.add(resolved)
    for entry in sorted(directory.iterdir()):
        if _is_hidden(entry):
            yield entry
        elif entry.is_symlink() and not entry.exists():
            raise UsageError(f"{entry} is a link to {entry.readlink()}, which doesn't exist")
        elif not entry.is_dir():
            yield entry
        elif entry.resolve() not in resolved.parents:  # a link to an ancestor would include its siblings
            yield from _walk_directory(entry, visited)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def read_image(path: Path, shape: tuple[int, int, int]) -> Tensor:
    """A (channels, height, width) tensor in [-1, 1], with the EXIF orientation applied. Alpha is dropped."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    try:
        with Image.open(path) as file:
            _seek_main_image(file, path)
            if _has_high_bit_depth(file, path):
                raise UsageError(f"{path} has more than 8 bits per channel: the bound is for 8-bit images")
            size = file.size  # from the header, so a huge file is rejected without decoding
            image = ImageOps.exif_transpose(file) if sorted(size) == sorted((width, height)) else file
            if image.size != (width, height):
                raise UsageError(f"{path} is {image.width}x{image.height}, but the model takes {width}x{height}")
            pixels = np.array(image.convert("RGBA").convert("L" if channels == 1 else "RGB"))
    except UsageError:
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of many types
        raise UsageError(f"can't read {path} as an image: {error}") from error
    return torch.from_numpy(pixels).reshape(height, width, channels).permute(2, 0, 1).contiguous().float() / 127.5 - 1


def _seek_main_image(file: ImageFile, path: Path) -> None:
    """Skip embedded previews and layers, which Pillow counts as frames. Raises if there are several main images."""
    from PIL import ImageSequence

    if file.format in ("MPO", "PSD"):  # these open on the primary image, or on the composite of the layers
        return
    frame_count = getattr(file, "n_frames", 1)
    if file.format == "TIFF" and frame_count > 1:
        # Bit 0 of NewSubfileType marks a reduced-resolution copy of another page.
        pages = [page.tell() for page in ImageSequence.Iterator(file) if not page.getexif().get(254, 0) & 1]
        if pages:
            file.seek(pages[0])
            frame_count = len(pages)
    if frame_count > 1:
        raise UsageError(f"{path} has {frame_count} frames or pages: save each as a separate image")


def _has_high_bit_depth(file: ImageFile, path: Path) -> bool:
    """Whether a channel has over 8 bits. Pillow's mode shows this only for grayscale: it silently narrows color."""
    if file.mode.startswith(("I", "F")):
        return True
    if file.format == "TIFF":
        return bool(np.max(file.getexif().get(258, 1)) > 8)  # BitsPerSample
    if file.format == "JPEG2000":  # Ssiz, in the SIZ segment, is the depth less one
        return path.read_bytes().partition(b"\xff\x4f\xff\x51")[2][38] & 0x7F >= 8
    if file.format == "AVIF":  # high_bitdepth, in the av1C box
        return bool(path.read_bytes().partition(b"av1C")[2][2] & 0x40)
    for decoder, _, _, arguments in file.tile:
        if decoder in ("ppm", "ppm_plain") and isinstance(arguments, tuple):
            return bool(arguments[-1] > 255)  # the largest value
        if decoder == "SGI16" or re.search(";16[BLN]", str(arguments)):  # a raw mode such as RGB;16B
            return True
    return False


def convert_to_images(samples: Tensor) -> list[PilImage]:
    """Convert a batch in [-1, 1] to PIL images."""
    from PIL import Image

    pixels = ((samples.float() + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8).movedim(1, -1).squeeze(-1)
    return [Image.fromarray(item) for item in pixels.numpy()]


def encode_image(image: PilImage, suffix: str, **options: Any) -> bytes:
    """Encode `image` in the format that `suffix` names."""
    from PIL import Image

    image_format = Image.registered_extensions().get(suffix.lower())
    if image_format not in Image.SAVE:
        raise UsageError("it doesn't end in an image format's suffix, such as .png")
    if image_format in ("ICO", "ICNS"):
        raise UsageError(f"{image_format} is for icons, and would resize the image")
    content = io.BytesIO()
    content.name = f"image{suffix.lower()}"  # .j2k and .jp2 are one format to Pillow, told apart by the name
    try:
        image.save(content, image_format, **options)
    except Exception as error:  # encoders raise different types for an unsupported size or mode
        raise UsageError(
            f"{image_format} can't hold {image.width}x{image.height} {image.mode} pixels: {error}"
        ) from error
    return content.getvalue()
