"""Checks that a written policy acts as its source does."""
