"""The compiler's bytecode, run by a small C extension."""
