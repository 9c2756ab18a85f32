"""Capturing any callable as a CUDA graph, and replaying it for as long as that gives the eager result."""
