"""The release, the file format, and the four variables that record them."""

from rlserve_runtime.errors import InputError

RELEASE = "0.2.0"
MODEL_FORMAT_VERSION = 1
READABLE_FORMATS = (1,)
KNOWN_FEATURES: frozenset[str] = frozenset()
"""What a manifest may list under `requires`."""

UNKNOWN_TRAINER_VERSION = "0.0.0"
TRAINER_VARIABLES = ("trainer_major_version", "trainer_minor_version", "trainer_patch_version")
VERSION_VARIABLES = (*TRAINER_VARIABLES, "model_format_version")


def release_of(version: str) -> str:
    """Reduces any PEP 440 version to major.minor.patch: `1.2.3.dev4` gives `1.2.3`."""
    from packaging.version import InvalidVersion, Version  # Acting never needs it.

    try:
        parsed = Version(version)
    except (InvalidVersion, TypeError):
        raise InputError(f"{version!r} is not a version. Write it as a string like '1.2.3'.") from None
    parts = (parsed.major, parsed.minor, parsed.micro)
    if max(parts) >= 2**31:
        raise InputError(f"Version {version!r} does not fit int32 variables. Keep each part below 2**31.")
    return ".".join(map(str, parts))


def version_values(trainer_version: str, model_format_version: int = MODEL_FORMAT_VERSION) -> dict[str, int]:
    """Returns the four version variables by name, for a major.minor.patch trainer version."""
    values = [*map(int, trainer_version.split(".")), model_format_version]
    return dict(zip(VERSION_VARIABLES, values, strict=True))
