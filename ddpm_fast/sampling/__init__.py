"""The whole sampling loop. `loop` is the entry, `plans` picks a sampler, and `stepper` or `replay` steps it."""
