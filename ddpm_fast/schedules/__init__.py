"""Noise schedules: the forward process, and the timesteps that a sampler visits."""
