"""Reads a robot's model, and runs a policy on it in MuJoCo. It needs the [mujoco] extra."""
