"""Stable-Baselines3 both ways: its models as our policies, and our policies with its `predict`."""
