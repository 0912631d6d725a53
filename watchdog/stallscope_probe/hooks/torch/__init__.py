"""Hooks on torch: c10d and CUDA graphs."""
