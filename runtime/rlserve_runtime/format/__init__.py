"""docs/format.md as code. Nothing here runs a graph."""
