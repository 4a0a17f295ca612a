"""The server's settings. Every replica gets the same ones."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

OldState = Literal["refuse", "reset", "keep"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `rlserve serve`.

    Attributes:
        name: The model's name in the Open Inference Protocol.
        temperature, epsilon: Override the policy's defaults.
        state: What to do with a snapshot that another policy made in mid-episode.
        max_body: In bytes.
        max_batch, max_queue: The most rows in one request or batch, and the most decisions that may wait in total.
        read_timeout: Seconds from the first byte of a request to its reply.
        poll: Seconds between checks for a new policy file. 0 turns them off.
    """

    name: str
    seed: int = 0
    temperature: float | None = None
    epsilon: float | None = None
    state: OldState = "refuse"
    log: Path | None = None
    rewards: Path | None = None
    token: str | None = field(default=None, repr=False)
    max_body: int = 8 * 2**20
    max_batch: int = 256
    max_queue: int = 4096
    read_timeout: float = 10.0
    poll: float = 1.0
    threads: int = 1
