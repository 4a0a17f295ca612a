"""Adopts Stable-Baselines3 models, and gives rlserve policies that library's `predict` method."""
