"""Sample from a diffusers pipeline. `ddpm_fast.patch` is the only line that this library adds.

python examples/sample.py google/ddpm-cifar10-32
"""

import argparse

import torch
from diffusers import DDPMPipeline
from diffusers.utils import make_image_grid

import ddpm_fast


def main() -> None:
    parser = argparse.ArgumentParser(description="Save a row of samples from an unconditional diffusion model.")
    parser.add_argument("model", help="a pipeline directory, or its name on the Hugging Face Hub")
    parser.add_argument("--out", default="samples.png")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    pipe = DDPMPipeline.from_pretrained(args.model).to("cuda" if torch.cuda.is_available() else "cpu")
    ddpm_fast.patch(pipe)

    generator = torch.Generator(pipe.device).manual_seed(args.seed)
    images = pipe(args.count, generator, args.steps).images
    make_image_grid(images, 1, args.count).save(args.out)
    print(ddpm_fast.report(pipe))


if __name__ == "__main__":
    main()
