"""The code generators: bytecode for the CPU, and CUDA source."""
