"""Fusing a scheduler by tracing its own code.

Nearly every `step` is linear in its tensors. A call first runs in a `sandbox`, with symbols for the data (`trace`).
That yields a `CallPlan`: one launch of `engine.combine`, and the updates to the attributes. The plan's cache key holds,
by value, everything that the sandbox exposed (`keys`), so a cached plan can't be stale.
"""
