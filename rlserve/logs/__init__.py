"""Reads decision logs and rewards, for replay, off-policy evaluation and training. See docs/log.md."""
