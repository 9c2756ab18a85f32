"""Which calls of a patched object were fused, which fell back, and why."""

from __future__ import annotations

from dataclasses import dataclass, field

MAX_REASONS = 16  # a reason may name a shape, so their number is unbounded


@dataclass
class Calls:
    """The calls of one method.

    Attributes:
        fused: the number of calls that ran a fused kernel.
        fell_back: the number of calls that ran the library's own code, by reason.
    """

    fused: int = 0
    fell_back: dict[str, int] = field(default_factory=dict)

    def record_fallback(self, reason: str) -> None:
        if reason not in self.fell_back and len(self.fell_back) >= MAX_REASONS:
            reason = "other reasons"
        self.fell_back[reason] = self.fell_back.get(reason, 0) + 1


class Replays(Calls):
    """The calls of a denoiser. `fused` counts those that were replayed as a graph."""

    @property
    def replayed(self) -> int:
        return self.fused


class Report(dict[str, Calls]):
    """`Calls` by the method's path from the argument of `report`, such as "scheduler.step"."""

    def __repr__(self) -> str:
        lines = []
        for path, calls in self.items():
            label = "replayed" if isinstance(calls, Replays) else "fused"
            lines.append(f"{path}: {calls.fused} {label}, {sum(calls.fell_back.values())} fell back")
            lines += [
                f"    {count} x {reason}" if count else f"    {reason}" for reason, count in calls.fell_back.items()
            ]
        return "\n".join(lines)
