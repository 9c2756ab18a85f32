"""Sample a published model through the fused steps, into a grid or a directory of images."""

from __future__ import annotations

import argparse
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm

import ddpm_fast.backends as backends
from ddpm_fast.cli import distributed, images, models, options, outputs, samplers
from ddpm_fast.cli.options import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage

ImageSampler = Callable[[Iterable[int]], Iterator[tuple[int, "PilImage"]]]  # indices -> (index, image)

MAX_GRID_PIXELS = 178_956_970  # Pillow opens nothing larger
DEFAULT_GRID = "samples.png"
SETTINGS_KEY = "ddpm-fast"  # of the PNG text chunk that records an image's settings
PNG_SIGNATURE, PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model_argument(parser)
    parser.add_argument("--steps", type=options.parse_positive_int, default=40, help="default: %(default)s")
    parser.add_argument("--seed", type=options.parse_seed, default=0, help="default: %(default)s")
    parser.add_argument("--count", type=options.parse_positive_int, default=16, help="images (default: %(default)s)")
    parser.add_argument(
        "--batch", type=options.parse_positive_int, default=64, help="images per batch (default: %(default)s)"
    )
    samplers.add_sampler_argument(parser)
    options.add_device_and_dtype(parser)
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument("-o", "--output", metavar="FILE", help=f"a grid of the images (default: {DEFAULT_GRID})")
    destination.add_argument(
        "--folder",
        dest="output_directory",
        metavar="DIRECTORY",
        help="write one PNG per image as it finishes; an interrupted run resumes",
    )


def run(arguments: argparse.Namespace) -> int:
    options.require_module("PIL", "diffusers")
    grid = None if arguments.output_directory else outputs.parse_output_path(arguments.output or DEFAULT_GRID)
    if grid and distributed.get_shard().world_size > 1:
        raise UsageError(f"--folder is required when WORLD_SIZE > 1, got {distributed.get_shard().world_size}")
    device, dtype = options.resolve_device(arguments), options.DTYPES[arguments.dtype]
    model = models.load_model(arguments.model, device, dtype)
    sampler = samplers.build_sampler(model, arguments.sampler, arguments.steps)

    def sample_images(indices: Iterable[int]) -> Iterator[tuple[int, PilImage]]:
        remaining = iter(indices)
        while batch := list(islice(remaining, arguments.batch)):
            # A CPU generator each, so that an image depends neither on its batch nor on the device.
            generators = [options.make_generator(arguments.seed, index) for index in batch]
            shape = (len(batch), *model.shape)
            samples = sampler(shape, generator=generators, device=device, dtype=dtype, progress=grid is not None)
            if not samples.isfinite().all():
                raise UsageError(f"the model returned NaN or infinity in {arguments.dtype}")
            yield from zip(batch, images.convert_to_images(samples), strict=True)

    if grid:
        outputs.check_distinct_paths({"--output": grid}, model.files)
        _write_grid(grid, arguments.count, model.shape, sample_images)
    else:
        settings = {name: getattr(arguments, name) for name in ("sampler", "steps", "seed", "dtype")}
        output_directory = Path(os.path.expanduser(arguments.output_directory))
        _write_directory(
            output_directory, arguments.count, json.dumps(settings | {"model": model.compute_digest()}), sample_images
        )
    if distributed.get_shard().rank == 0:
        print(
            f"wrote {grid or arguments.output_directory}, on {device} with the "
            f"{backends.choose_backend(device, dtype).name} backend"
        )
    return 0


def _write_grid(path: Path, count: int, shape: tuple[int, int, int], sample_images: ImageSampler) -> None:
    from PIL import Image

    channels, height, width = shape
    columns = math.isqrt(count - 1) + 1
    size = (columns * width, -(-count // columns) * height)
    if math.prod(size) > MAX_GRID_PIXELS:
        raise UsageError(f"--count {count} makes a grid of {size[0]}x{size[1]}, too large to open: use --folder")
    grid = Image.new("L" if channels == 1 else "RGB", size)
    try:
        images.encode_image(grid, path.suffix)  # checks before sampling that the format supports this size
    except UsageError as error:
        raise UsageError(f"can't write {path}: {error}") from error
    for index, image in sample_images(range(count)):
        grid.paste(image, (index % columns * width, index // columns * height))
    try:
        content = images.encode_image(grid, path.suffix)
    except UsageError as error:
        raise UsageError(
            f"{error}. {outputs.save_to_temporary_file(images.encode_image(grid, '.png'), '.png')}"
        ) from error
    outputs.write_file(path, content)


def _write_directory(output_directory: Path, count: int, settings: str, sample_images: ImageSampler) -> None:
    from PIL.PngImagePlugin import PngInfo

    outputs.make_directory(output_directory)
    completed, png_info = _find_completed_indices(output_directory, count, settings), PngInfo()
    png_info.add_text(SETTINGS_KEY, settings)
    with distributed.open_process_group() as shard:
        indices = shard.get_indices(count)
        with tqdm(
            total=len(indices), initial=sum(n in indices for n in completed), unit="image", disable=shard.rank > 0
        ) as progress:
            for index, image in sample_images(n for n in indices if n not in completed):
                outputs.write_file(
                    output_directory / _format_file_name(index), images.encode_image(image, ".png", pnginfo=png_info)
                )
                progress.update()
        shard.all_reduce(torch.zeros(1))  # a barrier: the first rank to finish may run torchrun's rendezvous server


def _format_file_name(index: int) -> str:
    return f"{index:06}.png"


def _find_completed_indices(output_directory: Path, count: int, settings: str) -> set[int]:
    """The indices of this run's intact images. Raises on any other image, which would be overwritten or mixed in."""
    from PIL import Image

    completed = set()
    for file in images.find_images([output_directory])[0]:
        index = int(file.stem) if file.stem.isdecimal() else count
        stored_settings, is_from_this_run = None, False
        try:
            with Image.open(file) as image:
                stored_settings = image.info.get(SETTINGS_KEY)
            is_from_this_run = stored_settings == settings
        except (OSError, Image.DecompressionBombError) as error:
            is_from_this_run = isinstance(error, OSError) and _is_truncated_in_header(file)
        if not is_from_this_run or index >= count or file != output_directory / _format_file_name(index):
            origin = f", made with {stored_settings}," if stored_settings not in (None, settings) else ""
            raise UsageError(f"{file}{origin} is not one of this run's {count} images: choose another --folder")
        if stored_settings is not None and _is_intact(file):
            completed.add(index)
    return completed


def _is_truncated_in_header(file: Path) -> bool:
    """Whether a file that Pillow can't open is the start of a PNG. After a power failure it may hold only zeros."""
    try:
        with file.open("rb") as stream:
            return PNG_SIGNATURE.startswith(stream.read(len(PNG_SIGNATURE)).rstrip(b"\0"))
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}") from error


def _is_intact(file: Path) -> bool:
    """Whether a PNG is complete, and its checksums match."""
    from PIL import Image

    content = file.read_bytes()
    try:
        Image.open(io.BytesIO(content)).verify()
    except (OSError, SyntaxError):  # Pillow raises SyntaxError for a bad checksum
        return False
    return content.endswith(PNG_END)
