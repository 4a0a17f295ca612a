"""What the families' descriptions share."""

from collections.abc import Sequence

from rlserve_runtime.format.spec import ObservationSpec


def observations_of(sources: Sequence[str], names: Sequence[str] | None = None) -> tuple[ObservationSpec, ...]:
    """One for each input. Several make a dict, by the inputs' names unless told."""
    return tuple(
        ObservationSpec(name=name if len(sources) > 1 else None, source=source)
        for source, name in zip(sources, names or sources, strict=True)
    )
