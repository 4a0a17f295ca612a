"""Counts of skipped items, with a few examples of each kind."""

from dataclasses import dataclass, field

_EXAMPLES = 3


@dataclass
class Tally:
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, example: str, count: int = 1) -> None:
        self.count += count
        if len(self.examples) < _EXAMPLES:
            self.examples.append(example)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return f"{self.count:,}" + (f" (such as {', '.join(self.examples)})" if self.examples else "")
