"""`Schedule`: a discrete-time diffusion process, in float64 NumPy."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Iterable
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.compiler import is_dynamo_compiling

from ddpm_fast.checks import check_choice, check_finite, check_positive_int
from ddpm_fast.integrations.adapters.registry import get_process
from ddpm_fast.schedules.betas import (
    check_betas,
    check_final_alpha_cumprod,
    check_timesteps,
    rescale_to_zero_terminal_snr,
)
from ddpm_fast.schedules.compiled_tables import RowBuilder, make_traced_table, register_schedule
from ddpm_fast.tables.rows import NoiseLevels
from ddpm_fast.tables.table import AnyTable, Table, TableCache


class Schedule:
    """The betas of a diffusion process, and the timesteps that a chain visits. Immutable.

    The process is x_t = √ᾱ_t x0 + √(1 - ᾱ_t) ε for t in 0..T-1, with ᾱ_t = ∏_{s ≤ t} (1 - β_s).

    Args:
        betas: (T,), each in (0, 1].
        zero_terminal_snr: rescale the betas so that the last ᾱ is 0 (Lin et al., 2024).
        final_alpha_cumprod: the ᾱ that the last reverse step goes to, in [ᾱ_0, 1], also after `respace`. The default
            is the clean data. CompVis latent-diffusion's DDIM sampler uses ᾱ_0.

    Attributes:
        betas: (T,) float64, each in (0, 1].
        alphas_cumprod: (T,) float64.
        timesteps: int64, descending. All of T-1 ... 0 unless respaced.
        steps: `len(timesteps)`.
        training_steps: T.
        final_alpha_cumprod: the ᾱ that the last reverse step goes to.
    """

    betas: NDArray[np.float64]
    alphas_cumprod: NDArray[np.float64]
    timesteps: NDArray[np.int64]
    steps: int
    training_steps: int
    final_alpha_cumprod: float
    _respaced_final: float  # `respace`'s final_alpha_cumprod: the constructor's, or 1 after `from_scheduler`
    _tables: TableCache
    _key: str

    def __init__(
        self,
        betas: ArrayLike | torch.Tensor,
        *,
        zero_terminal_snr: bool = False,
        final_alpha_cumprod: float | torch.Tensor = 1.0,
    ) -> None:
        values = check_betas(betas)
        if zero_terminal_snr:
            values = check_betas(rescale_to_zero_terminal_snr(values))
        name, final = "final_alpha_cumprod", final_alpha_cumprod
        if isinstance(final, torch.Tensor | np.ndarray):
            if math.prod(final.shape) != 1:
                raise ValueError(f"{name} must be one number, got shape {tuple(final.shape)}")
            final = final.item()
        final = check_finite(name, final)
        final = check_final_alpha_cumprod(name, final, last_alpha_cumprod=1 - values[0])
        self.__setstate__(
            {"betas": values, "timesteps": np.arange(len(values))[::-1], name: final, "respaced_final": final}
        )

    @classmethod
    def linear(
        cls, steps: int = 1000, start: float = 1e-4, end: float = 0.02, *, zero_terminal_snr: bool = False
    ) -> Schedule:
        """Ho et al.'s schedule: betas evenly spaced from `start` to `end`."""
        return cls(np.linspace(start, end, check_positive_int("steps", steps)), zero_terminal_snr=zero_terminal_snr)

    @classmethod
    def scaled_linear(
        cls, steps: int = 1000, start: float = 0.00085, end: float = 0.012, *, zero_terminal_snr: bool = False
    ) -> Schedule:
        """Stable Diffusion's schedule: the square roots of the betas are evenly spaced."""
        low, high = np.sqrt(check_betas([start, end]))
        return cls(np.linspace(low, high, check_positive_int("steps", steps)) ** 2, zero_terminal_snr=zero_terminal_snr)

    @classmethod
    def cosine(
        cls, steps: int = 1000, offset: float = 0.008, max_beta: float = 0.999, *, zero_terminal_snr: bool = False
    ) -> Schedule:
        """Nichol and Dhariwal's schedule: ᾱ follows a squared cosine."""
        time = np.linspace(0, 1, check_positive_int("steps", steps) + 1)
        signal = np.cos((time + offset) / (1 + offset) * np.pi / 2) ** 2
        return cls(np.minimum(1 - signal[1:] / signal[:-1], max_beta), zero_terminal_snr=zero_terminal_snr)

    @classmethod
    def sigmoid(
        cls, steps: int = 1000, start: float = 1e-4, end: float = 0.02, *, zero_terminal_snr: bool = False
    ) -> Schedule:
        """Betas that follow a sigmoid over [-6, 6], as diffusers' "sigmoid" does."""
        ramp = 1 / (1 + np.exp(-np.linspace(-6, 6, check_positive_int("steps", steps))))
        return cls(start + ramp * (end - start), zero_terminal_snr=zero_terminal_snr)

    @classmethod
    def from_scheduler(cls, scheduler: object) -> Schedule:
        """A library's betas, its current timesteps, and the ᾱ that its chain ends on. It is a snapshot."""
        try:
            betas, timesteps, final = get_process(scheduler)
            visited = check_timesteps(timesteps, len(betas))
        except ValueError as error:
            raise ValueError(
                f"{error}. For training, call from_scheduler before set_timesteps. For sampling, pass the scheduler "
                "itself to sample, or call respace on the training schedule."
            ) from None
        training = cls(betas)
        last = training.alphas_cumprod[visited.min()]
        final = check_final_alpha_cumprod("the scheduler's chain ends on ᾱ", final, last)
        return training._copy_with_timesteps(visited, final)

    def respace(self, steps: SupportsIndex | Iterable[SupportsIndex], spacing: str | None = None) -> Schedule:
        """The same process, visited at the listed timesteps, or at `steps` of its T.

        The new chain ends on the constructor's `final_alpha_cumprod`, by default the clean data.

        Args:
            steps: a count, or the timesteps in any order.
            spacing: for a count, "trailing" (the default), "leading" or "linspace".
        """
        total = len(self.betas)
        if spacing is not None:
            check_choice("spacing", spacing, ("trailing", "leading", "linspace"))
        timesteps: ArrayLike
        if isinstance(steps, Iterable) and getattr(steps, "ndim", 1) > 0:
            if spacing is not None:
                raise ValueError(f"spacing={spacing!r} has no effect on a list of timesteps: leave it out")
            timesteps = check_timesteps(steps, total)
        elif (count := check_positive_int("steps", steps)) > total:
            raise ValueError(f"can't take {count} steps of a schedule that has {total}")
        elif spacing in (None, "trailing"):
            timesteps = np.round(np.arange(1, count + 1) * total / count) - 1
        elif spacing == "leading":
            timesteps = np.arange(count) * (total // count)
        else:
            timesteps = np.round(np.linspace(0, total - 1, count))
        return self._copy_with_timesteps(timesteps, self._respaced_final)

    def _copy_with_timesteps(self, timesteps: ArrayLike, final_alpha_cumprod: float) -> Schedule:
        chain, descending = object.__new__(type(self)), np.sort(timesteps)[::-1]
        chain.__setstate__(self.__getstate__() | {"timesteps": descending, "final_alpha_cumprod": final_alpha_cumprod})
        return chain

    def __len__(self) -> int:
        return self.steps

    def __repr__(self) -> str:
        return f"Schedule({len(self)} of {len(self.betas)} steps, betas {self.betas[0]:.3g}..{self.betas[-1]:.3g})"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Schedule is immutable: build a new one instead of setting {name}")

    def __getstate__(self) -> dict[str, Any]:
        return {
            "betas": self.betas,
            "timesteps": self.timesteps,
            "final_alpha_cumprod": self.final_alpha_cumprod,
            "respaced_final": self._respaced_final,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        betas, timesteps = np.array(state["betas"], np.float64), np.array(state["timesteps"], np.int64)
        arrays = {"betas": betas, "timesteps": timesteps, "alphas_cumprod": np.cumprod(1 - betas)}
        for array in arrays.values():
            array.flags.writeable = False
        final = float(state.get("final_alpha_cumprod", 1.0))
        key = hashlib.sha256(b"/".join([betas.tobytes(), timesteps.tobytes(), final.hex().encode()])).hexdigest()
        vars(self).update(arrays, steps=len(timesteps), training_steps=len(betas), final_alpha_cumprod=final)
        vars(self).update(_tables=TableCache(), _key=key, _respaced_final=state.get("respaced_final", 1.0))
        register_schedule(self, key)

    def compute_levels(self) -> NoiseLevels:
        """@private Float64 levels for all T timesteps. Those that the chain skips are marked."""
        with np.errstate(divide="ignore"):
            log_alphas = np.log1p(-self.betas)  # so that 1 - ᾱ keeps its precision for tiny betas
        visited = self.timesteps[::-1]
        kept = np.isin(np.arange(len(log_alphas)), visited)
        signal, alpha, prev = np.cumsum(log_alphas), log_alphas.copy(), np.zeros_like(log_alphas)
        alpha[visited] = np.add.reduceat(log_alphas[: visited[-1] + 1], np.append(0, visited[:-1] + 1))
        prev[visited[1:]] = signal[visited[:-1]]
        if (final := self.final_alpha_cumprod) < 1:
            last = visited[0]
            prev[last] = signal[last] if final == self.alphas_cumprod[last] else np.log(final)
            alpha[last] = signal[last] - prev[last]
        pairs = [part for log in (signal, prev, alpha) for part in (np.exp(log), -np.expm1(log))]
        return NoiseLevels(*map(torch.from_numpy, (*pairs, kept, np.arange(len(log_alphas)) == visited[0])))

    def get_table(self, build: RowBuilder, *options: Hashable) -> AnyTable:
        """@private The cached table of `build(self.compute_levels(), *options)`."""
        return get_table(self, build, *options)


def get_table(schedule: Schedule, *key: Any) -> AnyTable:
    """`schedule.get_table(*key)`, with a type check of `schedule` on a cache miss. Every op starts here."""
    if not is_dynamo_compiling():
        try:
            return schedule._tables[key]  # type: ignore[no-any-return]
        except (KeyError, AttributeError):
            pass
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"this op takes a ddpm_fast.Schedule, got {type(schedule).__name__}. "
            "For a library's scheduler, pass Schedule.from_scheduler(scheduler). A Flow steps with euler_step."
        )
    build, options = key[0], key[1:]
    if is_dynamo_compiling():
        return make_traced_table(schedule, schedule._key, build, options)
    return schedule._tables.put(key, Table(lambda: build(schedule.compute_levels(), *options)))
