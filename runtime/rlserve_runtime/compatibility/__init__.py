"""The rules that decide whether a policy fits its caller. `check`, `load(expect=...)` and `swap` use them."""
