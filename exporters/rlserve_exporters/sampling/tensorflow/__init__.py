"""The sampler that the trainer learns with, and that ships in a SavedModel."""
