"""Train a small diffusers UNet on images of discs. `ddpm_fast.patch` is the only line that this library adds.

python examples/train.py discs && python examples/sample.py discs
"""

import argparse

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

import ddpm_fast

SIZE = 16


def draw_discs(count: int) -> torch.Tensor:
    """Coloured discs on black, in [-1, 1]."""
    axis = torch.arange(SIZE) + 0.5
    y, x = SIZE * (0.3 + 0.4 * torch.rand(2, count, 1, 1, 1))
    coverage = (SIZE / 4 - torch.hypot(axis[:, None] - y, axis - x)).clamp(0, 1)
    return coverage * (1 + torch.rand(count, 3, 1, 1)) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small diffusion model and save it as a pipeline.")
    parser.add_argument("output_directory", help="where to save the pipeline")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    unet = UNet2DModel(
        SIZE,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
    ).to(device)
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    ddpm_fast.patch(scheduler)

    for step in range(1, args.steps + 1):
        images = draw_discs(args.batch).to(device)
        noise, t = torch.randn_like(images), torch.randint(len(scheduler), (args.batch,), device=device)
        prediction = unet(scheduler.add_noise(images, noise, t), t).sample
        loss = torch.nn.functional.mse_loss(prediction, scheduler.get_velocity(images, noise, t))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    DDPMPipeline(unet, scheduler).save_pretrained(args.output_directory)
    print(ddpm_fast.report(scheduler))


if __name__ == "__main__":
    main()
