"""The TensorFlow side of an export: the source of truth that every file is proved against."""
