from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_fast.cli import main, models, options, samplers


def run(model, output, *options):
    assert main(["sample", model, "-o", str(output), *options]) == 0
    return np.array(Image.open(output)).astype(int)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm", "dpmpp_2m_sde", "euler_a"])
def test_an_image_depends_on_the_seed_but_not_on_its_batch(tiny_model, tmp_path, sampler):
    options = [tiny_model, tmp_path / "grid.PNG", "--steps", "4", "--count", "5", "--sampler", sampler]
    grid = run(*options)
    assert grid.shape == (16, 24, 3) and (grid[:8, :8] != grid[:8, 8:16]).any() and not grid[8:, 16:].any()
    assert abs(run(*options, "--batch", "2") - grid).max() <= 1
    assert abs(run(*options, "--seed", "1") - grid).max() > 20
    assert [file.name for file in tmp_path.iterdir()] == ["grid.PNG"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "21"], "21"),
        (["--steps", "0"], "'0'"),
        (["--device", "cuda:99"], "cuda:99"),
        (["-o", "missing/grid.png"], "missing/grid.png"),
        (["-o", "grid.txt"], "grid.txt"),
        (["-o", "grid.xbm"], "grid.xbm"),
        (["-o", "grid.h5"], "grid.h5"),
        (["-o", "grid.ico"], "grid.ico"),
        (["-o", "grid/"], "is a directory"),
        (["-o", "x" * 300 + ".png"], "too long"),
        (["--count", "30000000"], "--folder"),
        (["--sampler", "UNet2DModel"], "no sampler 'UNet2DModel'"),
        (["--sampler", "FlowMatchEulerDiscreteScheduler"], "another noising process"),
        (["--sampler", "DDIMInverseScheduler"], "would start pure noise at timestep 9"),
        (["--sampler", "DDIMScheduler", "--steps", "11"], "divide 20"),
        (["--sampler", "pndm", "--steps", "1"], "needs --steps of at least 4"),
        (["--sampler", "pndm", "--steps", "2"], "needs --steps of at least 4"),
    ],
)
def test_bad_options(tiny_model, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(models.PretrainedModel, "predict")  # rejected before any sampling
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["sample", tiny_model, "--steps", "2", *options]))
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_non_pipeline_directory_is_rejected(tiny_model, tmp_path, capsys):
    assert main(["sample", str(tmp_path), "-o", str(tmp_path / "grid.png")]) == 2
    assert f"can't load {tmp_path}" in capsys.readouterr().err


@pytest.mark.hub
def test_the_published_model_gives_smooth_varied_images(tmp_path):
    grid = run("google/ddpm-cifar10-32", tmp_path / "grid.png", "--count", "1", "--steps", "15")
    assert grid.std() > 20 and abs(np.diff(grid, axis=1)).mean() < grid.std() / 2  # in noise the ratio is 1.1


def test_oversized_grid_is_rejected_before_sampling(edited_model, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(models.PretrainedModel, "predict")
    model = edited_model(unet={"sample_size": [8, 4096]})
    assert main(["sample", model, "--steps", "2", "-o", str(tmp_path / "grid.webp")]) == 2
    assert "WEBP can't hold 16384x32" in capsys.readouterr().err


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
@pytest.mark.parametrize("steps", [1, 7, 11, 20])
def test_a_chain_runs_from_the_last_timestep_through_its_own_steps(edited_model, sampler, steps):
    """On data that are all one value, a model that knows it sees x_t at exactly the level that t claims."""
    model = models.load_model(
        edited_model(scheduler={"steps_offset": 1, "variance_type": "fixed_small"}), torch.device("cpu"), torch.float32
    )
    signal, seen = torch.tensor(model.schedule.alphas_cumprod).float(), {}

    def predict_ideal(module, inputs, output):
        x, t = inputs
        seen[int(t[0])] = output.sample = (x - 0.1 * signal[t[0]].sqrt()) / (1 - signal[t[0]]).sqrt()

    model.unet.register_forward_hook(predict_ideal)
    result = samplers.build_sampler(model, sampler, steps)((32, *model.shape))
    assert next(iter(seen)) == 19 and len(seen) == steps and result.sub(0.1).abs().max() < 1e-4
    assert [float(noise.std()) for noise in seen.values()] == pytest.approx([1] * steps, abs=0.05)


@pytest.mark.parametrize(
    ("sampler", "steps"),
    [
        *(
            (name, 100)
            for name in (*samplers.BUILTIN_SAMPLERS, *samplers.SCHEDULER_ALIASES, "DPMSolverMultistepScheduler")
        ),
        ("euler", 122),
    ],
)
def test_every_sampler_matches_data_distribution(edited_model, sampler, steps):
    """With the ideal model of N(0.3, 0.2²), on betas that most of diffusers' schedulers can't name."""
    betas = {"num_train_timesteps": 1000, "beta_start": 1e-4, "beta_end": 0.02, "beta_schedule": "sigmoid"}
    model = models.load_model(edited_model(scheduler=betas), torch.device("cpu"), torch.float32)

    def predict_ideal(x, t):
        signal = np.interp(float(t[0]), range(1000), model.schedule.alphas_cumprod)
        return SimpleNamespace(sample=(1 - signal) ** 0.5 * (x - 0.3 * signal**0.5) / (0.04 * signal + 1 - signal))

    model.unet.forward = predict_ideal
    result = samplers.build_sampler(model, sampler, steps)((32, *model.shape))
    assert float(result.mean()) == pytest.approx(0.3, abs=0.01) and float(result.std()) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_a_dpm_solver_pipeline_samples_as_its_ddpm_does(tiny_model, edited_model, tmp_path, sampler):
    solver = edited_model(
        scheduler={"variance_type": None}, index={"scheduler": ["diffusers", "DPMSolverMultistepScheduler"]}
    )
    settings = [tmp_path / "grid.png", "--steps", "3", "--count", "1", "--sampler", sampler]
    assert (run(solver, *settings) == run(tiny_model, *settings)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unet": {"sample_size": None}}, "sample_size is null"),
        ({"unet": {"layers_per_block": 2}}, "lacks the weights down_blocks.0.resnets.1."),
        ({"unet": {"out_channels": 6}}, "conv_out"),
        ({"scheduler": {"variance_type": "learned_range"}}, "3 channels into 3"),
        ({"scheduler": {"prediction_type": "flow_prediction"}}, "flow_prediction"),
        ({"scheduler": {"beta_schedule": "unheard_of"}}, "unheard_of"),
        ({"scheduler": {"num_train_timesteps": "20"}}, "scheduler_config.json has a value of the wrong type"),
    ],
)
def test_invalid_model_gives_one_line_error(edited_model, tmp_path, capsys, changes, message):
    assert main(["sample", edited_model(**changes), "--steps", "2", "-o", str(tmp_path / "grid.png")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def sample_to_directory(model, directory, *extra):
    return main(
        ["sample", model, "--steps", "2", "--count", "4", "--device", "cpu", "--folder", str(directory), *extra]
    )


def load_images(directory):
    return np.stack([np.array(Image.open(file)).astype(int) for file in sorted(Path(directory).iterdir())])


def test_directory_output_matches_grid(tiny_model, tmp_path):
    assert sample_to_directory(tiny_model, tmp_path / "new/images") == 0
    grid = run(tiny_model, tmp_path / "grid.png", "--steps", "2", "--count", "4", "--device", "cpu")
    assert (
        load_images(tmp_path / "new/images") == grid.reshape(2, 8, 2, 8, 3).swapaxes(1, 2).reshape(4, 8, 8, 3)
    ).all()


def test_interrupted_run_resumes(tiny_model, tmp_path, monkeypatch):
    drawn, make_generator = [], options.make_generator

    def interrupt_once(seed, index):
        drawn.append(index)
        if drawn == [0, 1, 2]:
            raise KeyboardInterrupt
        return make_generator(seed, index)

    monkeypatch.setattr(options, "make_generator", interrupt_once)
    assert sample_to_directory(tiny_model, tmp_path / "stopped", "--batch", "2", "--count", "30000000") == 130
    assert sorted(file.name for file in (tmp_path / "stopped").iterdir()) == ["000000.png", "000001.png"]
    assert sample_to_directory(tiny_model, tmp_path / "stopped") == 0 and drawn == [0, 1, 2, 2, 3]
    assert sample_to_directory(tiny_model, tmp_path / "whole") == 0
    assert abs(load_images(tmp_path / "stopped") - load_images(tmp_path / "whole")).max() <= 1


def test_a_damaged_image_is_sampled_again(tiny_model, tmp_path):
    corruptions = [
        *(lambda content, size=size: content[:size] for size in (0, 5, 20, 60, -100, -13, -2)),
        lambda content: bytes(len(content)),
        lambda content: content[:-60] + bytes(20) + content[-40:],
    ]
    options = ["--count", str(len(corruptions))]
    assert sample_to_directory(tiny_model, tmp_path, *options) == 0
    expected = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    for corrupt, (file, content) in zip(corruptions, expected.items(), strict=True):
        file.write_bytes(corrupt(content))
    assert sample_to_directory(tiny_model, tmp_path, *options) == 0
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected


@pytest.mark.parametrize(("name", "content"), [("000001.png", b"not an image"), ("photo.png", b""), ("1.png", b"")])
def test_an_unrelated_unreadable_file_is_not_overwritten(tiny_model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert sample_to_directory(tiny_model, tmp_path) == 2 and (tmp_path / name).read_bytes() == content


def test_two_runs_never_mix_in_a_directory(edited_model, tmp_path, capsys):
    directory, model = tmp_path / "images", edited_model()
    assert sample_to_directory(model, directory) == 0
    before = load_images(directory)
    assert (
        sample_to_directory(model, directory, "--seed", "1")
        == sample_to_directory(model, directory, "--count", "3")
        == 2
    )
    assert (
        sample_to_directory(edited_model(scheduler={"beta_end": 0.2}), directory) == 2
    )  # another model under the same name
    assert capsys.readouterr().err.count("is not one of this run's") == 3 and (load_images(directory) == before).all()


@pytest.mark.slow
def test_two_processes_fill_one_directory(tiny_model, tmp_path, torchrun):
    settings = ["--steps", "2", "--count", "5", "--device", "cpu"]
    assert torchrun("sample", tiny_model, *settings, "--folder", tmp_path / "shared").count("wrote") == 1
    assert sample_to_directory(tiny_model, tmp_path / "alone", *settings) == 0
    assert abs(load_images(tmp_path / "shared") - load_images(tmp_path / "alone")).max() <= 1
