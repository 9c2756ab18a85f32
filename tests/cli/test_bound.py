import json
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, TiffImagePlugin

import ddpm_fast as df
from ddpm_fast.cli import bound, images, main, options
from tests.support import compute_reference

SHAPE = (3, 8, 8)


@pytest.fixture
def image_directory(tmp_path):
    image_directory, random = tmp_path / "my images", np.random.default_rng(0)
    (image_directory / "nested").mkdir(parents=True)
    for name in ("a.png", "B.PNG", "nested/é.bmp"):
        Image.fromarray(random.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(image_directory / name)
    for non_image in ("notes.txt", ".DS_Store", "._a.png", "Thumbs.db", "data.h5"):
        (image_directory / non_image).write_text("not an image")
    return image_directory


def run(model, image_directory, *extra):
    output = image_directory.parent / "result.json"
    assert main(["bound", model, str(image_directory), "--json", str(output), "--device", "cpu", *extra]) == 0
    return json.loads(output.read_text())


def test_bound_matches_reference(tiny_model, image_directory, capsys):
    from diffusers import DDPMPipeline

    result, pipeline = (
        run(tiny_model, image_directory, "--batch", "7", "--plot", str(image_directory.parent / "terms.png")),
        DDPMPipeline.from_pretrained(tiny_model),
    )
    s, t, totals = df.Schedule(pipeline.scheduler.betas), torch.arange(20), []
    for index, file in enumerate(images.find_images([image_directory])[0]):
        generator, x0 = options.make_generator(0, index), images.read_image(file, SHAPE).expand(20, *SHAPE)
        torch.rand(20, dtype=torch.float64, generator=generator)  # the pick of timesteps
        x_t = compute_reference(
            "q_sample", s, x0, t, noise=torch.stack([torch.randn(SHAPE, generator=generator) for _ in t])
        )
        output = pipeline.unet(torch.from_numpy(x_t).float(), t).sample
        nats = (
            compute_reference("vlb_term", s, output, x0, x_t, t, variance="fixed_large", clip=1).sum()
            + compute_reference("prior_term", s, x0)[0]
        )
        totals.append(nats / 192 / math.log(2))
    bits = result["bits_per_dim"]
    assert (
        bits["total"] == pytest.approx(np.mean(totals), rel=1e-5) == bits["prior"] + bits["rate"] + bits["distortion"]
    )
    assert result["standard_error"]["total"] == pytest.approx(np.std(totals, ddof=1) / 3**0.5, rel=1e-3)
    printed = capsys.readouterr()
    assert f"{bits['total']:.5f} +/-" in printed.out and "skipped 5" in printed.err
    assert Image.open(image_directory.parent / "terms.png").size == (1050, 600)


def test_sampled_timesteps_estimate_bound(tiny_model, image_directory):
    whole = run(tiny_model, image_directory)["bits_per_dim"]["rate"]
    rates = [
        run(tiny_model, image_directory, "--timesteps", "5", "--seed", str(seed))["bits_per_dim"]["rate"]
        for seed in range(12)
    ]
    assert np.mean(rates) == pytest.approx(whole, rel=0.08)


@pytest.mark.slow
def test_two_processes_give_the_same_answer(tiny_model, image_directory, torchrun):
    alone, output = run(tiny_model, image_directory, "--timesteps", "6"), image_directory.parent / "shared.json"
    printed = torchrun("bound", tiny_model, image_directory, "--timesteps", "6", "--device", "cpu", "--json", output)
    shared = json.loads(output.read_text())
    assert printed.count("total") == 1
    for key in ("bits_per_dim", "standard_error"):
        assert shared[key] == pytest.approx(alone[key], rel=1e-5)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "transparent palette", "rotated"])
def test_an_image_reads_the_same_however_it_was_saved(tmp_path, mode):
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    image, file = Image.fromarray(grey), tmp_path / "image.png"
    if mode == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)
    elif mode == "transparent palette":
        image.convert("P").save(file, transparency=bytes(range(256)))
    else:
        image.convert(mode).save(file)
    for channels in (1, 3):
        assert torch.equal(
            images.read_image(file, (channels, 6, 8)), (torch.from_numpy(grey) / 127.5 - 1).expand(channels, 6, 8)
        )


def test_all_invalid_files_are_reported_together(tiny_model, image_directory, capsys):
    Image.new("RGB", (8, 9)).save(image_directory / "tall.png")
    Image.fromarray(np.full((8, 8), 40_000, np.uint16)).save(image_directory / "deep.png")
    (image_directory / "cut.png").write_bytes((image_directory / "a.png").read_bytes()[:100])
    assert main(["bound", tiny_model, str(image_directory), str(image_directory / "notes.txt")]) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in ("tall.png is 8x9", "deep.png has more than 8 bits", "cut.png", "notes.txt"))


@pytest.mark.parametrize(("name", "message"), [("absent", "doesn't exist"), ("", "no images")])
def test_missing_images_are_rejected(tiny_model, tmp_path, capsys, name, message):
    assert main(["bound", tiny_model, str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


def test_one_image_has_no_standard_error(tiny_model, image_directory):
    assert run(tiny_model, image_directory / "a.png", "--timesteps", "2")["standard_error"]["total"] is None


def test_linked_directories_are_searched_once_and_a_cycle_ends(tiny_model, image_directory):
    external_directory = image_directory.parent / "elsewhere"
    external_directory.mkdir()
    for index in range(4):
        Image.new("RGB", (8, 8), index).save(external_directory / f"{index}.png")
    Image.new("RGB", (8, 8)).save(image_directory.parent / "neighbour.png")
    for link, target in {
        "linked": external_directory,
        "again": external_directory,
        "nested/loop": image_directory,
        "up": image_directory.parent,
    }.items():
        (image_directory / link).symlink_to(target)
    (external_directory / "back").symlink_to(image_directory)
    assert run(tiny_model, image_directory, "--timesteps", "2")["images"] == 7


def test_dangling_symlink_is_rejected(tiny_model, image_directory, capsys):
    (image_directory / "more").symlink_to("unmounted")
    assert main(["bound", tiny_model, str(image_directory)]) == 2
    assert "more is a link to unmounted" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["tiff", "gif", "png", "webp"])
def test_multi_frame_file_is_rejected(tmp_path, suffix):
    first, *others = (Image.new("RGB", (8, 8), (20 * index, 0, 0)) for index in range(10))
    first.save(tmp_path / f"stack.{suffix}", save_all=True, append_images=others)
    with pytest.raises(options.UsageError, match=f"stack.{suffix} has 10 frames"):
        images.read_image(tmp_path / f"stack.{suffix}", SHAPE)


def test_a_jpeg_with_an_embedded_preview_is_read_as_its_main_image(tmp_path):
    main_image, preview = Image.new("RGB", (8, 8), (200, 100, 50)), Image.new("RGB", (4, 4))
    main_image.save(tmp_path / "single.jpg")
    main_image.save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[preview])
    assert Image.open(tmp_path / "camera.jpg").n_frames == 2
    assert torch.equal(
        images.read_image(tmp_path / "camera.jpg", SHAPE), images.read_image(tmp_path / "single.jpg", SHAPE)
    )


@pytest.mark.parametrize("preview_index", [0, 1])
def test_a_tiff_with_an_embedded_preview_is_read_as_its_main_image(tmp_path, preview_index):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scan.tiff", new=True) as writer:
        for index in range(2):
            is_preview = index == preview_index
            page = Image.new("RGB", (4, 4), "black") if is_preview else Image.new("RGB", (8, 8), "white")
            page.save(writer, "TIFF", tiffinfo={254: int(is_preview)})
            writer.newFrame()
    assert torch.equal(images.read_image(tmp_path / "scan.tiff", SHAPE), torch.ones(SHAPE))


def make_16_bit_png(colour_type, channels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header, rows = struct.pack(">IIBBBBB", 8, 8, 16, colour_type, 0, 0, 0), bytes(8 * (1 + 16 * channels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")))


def make_high_bit_depth_encoder(suffix, edit, **settings):
    return lambda: edit(images.encode_image(Image.new("RGB", (8, 8)), suffix, **settings))


def set_high_bit_depth(avif):
    index = avif.index(b"av1C") + 6
    avif = avif[:index] + bytes([avif[index] | 0x40]) + avif[index + 1 :]
    return avif.replace(b"\x03\x08\x08\x08", b"\x03\x0a\x0a\x0a")


HIGH_BIT_DEPTH_FILES = {
    "rgb.png": lambda: make_16_bit_png(2, 3),
    "grey and alpha.png": lambda: make_16_bit_png(4, 2),
    "rgba.png": lambda: make_16_bit_png(6, 4),
    "rgb.ppm": lambda: b"P6 8 8 65535\n" + bytes(384),
    "rgb.tiff": make_high_bit_depth_encoder(
        ".tiff", lambda file: file.replace(b"\x08\x00" * 3, b"\x10\x00" * 3) + bytes(192)
    ),
    "rgb.sgi": make_high_bit_depth_encoder(".sgi", bytes, bpc=2),
    "rgb.jp2": make_high_bit_depth_encoder(".jp2", lambda file: file.replace(b"\x07\x01\x01" * 3, b"\x0f\x01\x01" * 3)),
    "rgb.avif": make_high_bit_depth_encoder(".avif", set_high_bit_depth),
}


@pytest.mark.parametrize("name", HIGH_BIT_DEPTH_FILES)
def test_high_bit_depth_is_rejected(tmp_path, name):
    file = tmp_path / name
    if file.suffix not in Image.registered_extensions():
        pytest.skip(f"this Pillow has no {file.suffix}")
    file.write_bytes(HIGH_BIT_DEPTH_FILES[name]())
    with pytest.raises(options.UsageError, match=f"{name} has more than 8 bits"):
        images.read_image(file, SHAPE)
    Image.new("RGB", (8, 8), "white").save(file)
    assert images.read_image(file, SHAPE).eq(1).all()


def test_unsupported_image_format_is_reported(tiny_model, image_directory, capsys):
    (image_directory / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert main(["bound", tiny_model, str(image_directory)]) == 2
    assert "phone.HEIC" in capsys.readouterr().err


@pytest.mark.parametrize(
    "outputs",
    [
        ["--json", "my images/a.png"],
        ["--plot", "my images/nested/../B.PNG"],
        ["--plot", "link.png"],
        ["--json", "edited/unet/config.json"],
        ["--json", "edited/unet/diffusion_pytorch_model.safetensors"],
        ["--json", "new.png", "--plot", "./new.png"],
    ],
)
def test_no_input_is_overwritten(edited_model, image_directory, monkeypatch, capsys, outputs):
    def read_all_files():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    monkeypatch.chdir(image_directory.parent)
    Path("link.png").symlink_to(image_directory / "a.png")
    model, before = edited_model(), read_all_files()
    assert main(["bound", model, str(image_directory), *outputs]) == 2
    assert "would overwrite" in capsys.readouterr().err and read_all_files() == before


def test_a_closed_pipe_loses_no_file(tiny_model, image_directory, monkeypatch):
    def raise_broken_pipe(result):
        raise BrokenPipeError

    monkeypatch.setattr(bound, "_print_result", raise_broken_pipe)
    with pytest.raises(BrokenPipeError):
        run(tiny_model, image_directory, "--timesteps", "2", "--plot", str(image_directory.parent / "terms.svg"))
    assert json.loads((image_directory.parent / "result.json").read_text())["images"] == 3
    assert "<svg" in (image_directory.parent / "terms.svg").read_text()


def test_a_dpm_solver_pipeline_has_the_small_variance(edited_model, image_directory):
    small = run(edited_model(scheduler={"variance_type": "fixed_small"}), image_directory, "--timesteps", "3")
    solver = edited_model(
        scheduler={"variance_type": None}, index={"scheduler": ["diffusers", "DPMSolverMultistepScheduler"]}
    )
    assert run(solver, image_directory, "--timesteps", "3") == small
