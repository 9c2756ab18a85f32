"""Measure a model's variational bound on images, in bits per dimension."""

from __future__ import annotations

import argparse
import io
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ddpm_fast.cli import distributed, images, models, options, outputs
from ddpm_fast.cli.options import UsageError
from ddpm_fast.elbo.estimate import chain_bound, compute_strata
from ddpm_fast.engine import Threshold

COMPONENTS = ("prior", "rate", "distortion", "total")


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model_argument(parser)
    parser.add_argument("images", nargs="+", type=Path, help="image files, or directories to search recursively")
    parser.add_argument(
        "--timesteps",
        type=options.parse_positive_int,
        metavar="N",
        help="estimate from N stratified timesteps per image (default: all)",
    )
    parser.add_argument("--seed", type=options.parse_seed, default=0, help="default: %(default)s")
    parser.add_argument(
        "--batch", type=options.parse_positive_int, default=32, help="timesteps per model call (default: %(default)s)"
    )
    options.add_device_and_dtype(parser)
    parser.add_argument("--json", type=outputs.parse_output_path, metavar="FILE", help="write the result as JSON")
    parser.add_argument(
        "--plot", type=outputs.parse_output_path, metavar="FILE", help="plot the terms over t: .png, .svg or .pdf"
    )


def run(arguments: argparse.Namespace) -> int:
    options.require_module("PIL", "diffusers")
    if arguments.timesteps == 1:
        raise UsageError("--timesteps must be at least 2 (one for the distortion, one for the rate), got 1")
    if arguments.plot:
        options.require_module("matplotlib", "plot")
        if arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"{arguments.plot} must end in .png, .svg or .pdf")
    files, skipped = images.find_images(arguments.images)
    if not files:
        raise UsageError(f"there are no images in {', '.join(map(str, arguments.images))}")
    model = models.load_model(arguments.model, options.resolve_device(arguments), options.DTYPES[arguments.dtype])
    outputs.check_distinct_paths({"--json": arguments.json, "--plot": arguments.plot}, [*files, *model.files])
    if isinstance(model.clip, Threshold):
        raise UsageError("the model's scheduler uses dynamic thresholding, which the bound doesn't support")
    _check_images(files, model.shape)

    edges = compute_strata(model.schedule.steps, arguments.timesteps or model.schedule.steps)
    with distributed.open_process_group() as shard:
        if skipped and shard.rank == 0:
            print(f"skipped {len(skipped)} hidden or non-image: {options.format_list(skipped)}", file=sys.stderr)
        sums = shard.all_reduce(_evaluate_bound(arguments, model, files, len(edges) - 1, shard))
    if shard.rank == 0:
        result = _summarize_bound(arguments, len(files), edges, sums)
        with ExitStack() as reports:  # each runs, last first, even if another fails
            if arguments.plot:
                reports.callback(_plot_result, arguments.plot, result)
            if arguments.json:
                reports.callback(outputs.write_json, arguments.json, result)
            _print_result(result)
    return 0


def _check_images(files: list[Path], shape: tuple[int, int, int]) -> None:
    """Validate every file before the evaluation starts, and report all errors together."""
    error_messages = []
    for file in files:
        try:
            images.read_image(file, shape)
        except UsageError as error:
            error_messages.append(str(error))
    if error_messages:
        raise UsageError(
            "\n".join(error_messages[:20] + [f"and {len(error_messages) - 20} more"] * (len(error_messages) > 20))
        )


def _evaluate_bound(
    arguments: argparse.Namespace,
    model: models.PretrainedModel,
    files: list[Path],
    terms: int,
    shard: distributed.Shard,
) -> Tensor:
    """Sums over this process's images, in bits per dimension: of COMPONENTS, of their squares, and of each term."""
    sums, indices = torch.zeros(2 * len(COMPONENTS) + terms, dtype=torch.float64), shard.get_indices(len(files))
    nats_per_bit_per_dim = math.prod(model.shape) * math.log(2)
    with tqdm(total=len(indices) * terms, unit="term", disable=shard.rank > 0) as progress:
        for index in indices:
            bound = chain_bound(
                model.predict,
                model.schedule,
                images.read_image(files[index], model.shape).to(model.unet.device)[None],
                model.prediction,
                model.variance,
                model.clip,
                timesteps=terms if arguments.timesteps else None,
                batch=arguments.batch,
                # Seeded by the image's index, so that the result is independent of the rank.
                generator=options.make_generator(arguments.seed, index),
                callback=progress.update,
            )
            if not bound.total.isfinite():
                raise UsageError(f"the model returned NaN or infinity on {files[index]} in {arguments.dtype}")
            components = torch.cat([getattr(bound, component) for component in COMPONENTS]) / nats_per_bit_per_dim
            sums += torch.cat([components, components**2, bound.terms[0] / nats_per_bit_per_dim])
    return sums


def _summarize_bound(arguments: argparse.Namespace, count: int, edges: Tensor, sums: Tensor) -> dict[str, Any]:
    means, squares, terms = (
        component.tolist() for component in (sums / count).split([len(COMPONENTS), len(COMPONENTS), len(edges) - 1])
    )
    errors = [
        math.sqrt(max(s - m * m, 0) / (count - 1)) if count > 1 else None for m, s in zip(means, squares, strict=True)
    ]
    strata = zip(edges[:-1].tolist(), edges[1:].tolist(), terms, strict=True)
    return {
        "model": arguments.model,
        "images": count,
        "timesteps": len(terms),
        "seed": arguments.seed,
        "bits_per_dim": dict(zip(COMPONENTS, means, strict=True)),
        "standard_error": dict(zip(COMPONENTS, errors, strict=True)),
        "terms": [{"first": first, "last": end - 1, "bits_per_dim": bits} for first, end, bits in strata],
    }


def _print_result(result: dict[str, Any]) -> None:
    print(f"{result['images']} image{'s' * (result['images'] > 1)}, {result['timesteps']} timesteps each")
    for component in COMPONENTS:
        error = result["standard_error"][component]
        error_text = "" if error is None else f" +/- {error:.5f}"
        print(f"{component:<11}{result['bits_per_dim'][component]:9.5f}{error_text} bits/dim")
    sys.stdout.flush()


def _plot_result(path: Path, result: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, terms = figure.subplots(), result["terms"]
    axes.plot([(term["first"] + term["last"]) / 2 for term in terms], [term["bits_per_dim"] for term in terms], ".-")
    axes.set_xscale("symlog", linthresh=1)
    axes.set(xlabel="timestep (0 is the distortion)", ylabel="bits/dim per step", yscale="log", xlim=(-0.2, None))
    axes.set_title(f"{result['model']}: {result['bits_per_dim']['total']:.3f} bits/dim", parse_math=False)
    axes.grid(alpha=0.3)
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=150)
    outputs.write_file(path, content.getvalue())
