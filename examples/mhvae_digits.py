"""Trains a two-layer hierarchical VAE on scikit-learn's digits, and plots its bound and its samples."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import ddpm_fast as df


class GaussianMLP(nn.Sequential):
    def __init__(self, inputs, outputs, width=192):
        super().__init__(
            nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2 * outputs)
        )

    def forward(self, x):
        return super().forward(x).chunk(2, 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=80)
parser.add_argument("--output", default="mhvae_digits.png")
arguments = parser.parse_args()

torch.manual_seed(0)
digits = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1  # 17 grey levels in [-1, 1]
train, test = digits[torch.randperm(len(digits))].split(1500)
model = df.MHVAE(
    [GaussianMLP(64, 12), GaussianMLP(12, 4)], [GaussianMLP(12, 64), GaussianMLP(4, 12)], "discretized", bin_width=1 / 8
)
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
to_bits = -1 / (64 * math.log(2))

history = []
for _ in range(arguments.epochs):
    for batch in train[torch.randperm(len(train))].split(100):
        optimizer.zero_grad()
        (-model.elbo(batch).total.mean()).backward()
        optimizer.step()
    with torch.no_grad():
        history.append([to_bits * model.elbo(x).total.mean().item() for x in (train, test)])

with torch.no_grad():
    weighted = to_bits * model.elbo(test, draws=100, importance_weighted=True).total.mean().item()
    samples = model.sample((36, 4), mean=True)
print(f"test bits/dim: {history[0][1]:.3f} after one epoch, {history[-1][1]:.3f} at the end, {weighted:.3f} weighted")

figure = Figure(figsize=(9, 4), layout="constrained")
curve, grid = figure.subplots(1, 2)
curve.plot(history, label=["train", "test"])
curve.set(xlabel="epoch", ylabel="negative ELBO, bits/dim")
curve.legend()
tiles = nn.functional.pad(samples.reshape(6, 6, 8, 8), (1, 1, 1, 1), value=-1)
grid.imshow(tiles.permute(0, 2, 1, 3).reshape(60, 60).numpy(), cmap="gray_r", vmin=-1, vmax=1)
grid.set(title="samples", xticks=[], yticks=[])
figure.savefig(arguments.output)
