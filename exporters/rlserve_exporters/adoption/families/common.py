"""Helpers that several families share."""

from collections.abc import Sequence

from rlserve_runtime.format.spec import ObservationSpec


def observations_of(sources: Sequence[str], names: Sequence[str] | None = None) -> tuple[ObservationSpec, ...]:
    """Returns one observation for each input. Several form a dict, keyed by `names` or else by the input names."""
    return tuple(
        ObservationSpec(name=name if len(sources) > 1 else None, source=source)
        for source, name in zip(sources, names or sources, strict=True)
    )
