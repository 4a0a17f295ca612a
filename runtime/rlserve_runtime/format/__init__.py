"""Implements docs/format.md. Nothing here runs a graph."""
