"""Reads a trainer's own description of a robot policy, and turns it into a spec. Each format has a module."""
