"""Reads decision logs and rewards: to replay them, to judge a policy by them, and to learn. See docs/log.md."""
