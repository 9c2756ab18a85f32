"""The benchmark cases, their baselines and their timing. `ddpm-fast bench` and `benchmarks/` both run these."""
