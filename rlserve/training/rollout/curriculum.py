"""Lessons that set the environment's parameters, and the rule for moving from one to the next."""

from collections.abc import Sequence
from typing import Any

from rlserve.training.config import Lesson


def parameters(lessons: Sequence[Lesson], index: int) -> dict[str, Any]:
    """Returns a lesson's effective parameters: its own, merged over those of the earlier lessons."""
    return {name: value for lesson in lessons[: index + 1] for name, value in lesson.parameters.items()}


def is_passed(lesson: Lesson, progress: float, returns: Sequence[float]) -> bool:
    """Whether either of the lesson's thresholds is met.

    Args:
        progress: The share of the run's steps that have been taken.
        returns: The returns of the episodes that began during this lesson, newest last.
    """
    if lesson.progress is not None and progress >= lesson.progress:
        return True
    latest = list(returns)[-lesson.episodes :]
    return lesson.reward is not None and len(latest) == lesson.episodes and sum(latest) / len(latest) >= lesson.reward
