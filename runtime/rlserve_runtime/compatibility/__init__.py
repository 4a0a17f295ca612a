"""One set of rules for whether a policy fits its caller: behind `check`, `load(expect=...)` and `swap`."""
