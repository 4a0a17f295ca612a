"""Notices that the policy file was replaced, and loads the new one only if it would break no client."""

import logging
from pathlib import Path

from rlserve.serving.served_policy import ServedPolicy
from rlserve.serving.settings import Settings
from rlserve_runtime.acting.successor import against_policy
from rlserve_runtime.compatibility.compare import require_fit
from rlserve_runtime.engines.select import open_verified
from rlserve_runtime.errors import Error
from rlserve_runtime.format.policy_file import PolicyFile, read_policy_file

logger = logging.getLogger("rlserve")


def open_model(file: PolicyFile, settings: Settings) -> ServedPolicy:
    return ServedPolicy(open_verified(file, threads=settings.threads), settings)


class Watcher:
    """Watches a path for a new policy, also through symbolic links.

    Attributes:
        file, model: The last accepted policy file, and its loaded form.
        refused: How many replacements were refused.
    """

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path, self._settings, self.refused = path, settings, 0
        self._seen = self._stamp()
        self.file = read_policy_file(path)
        self.model = open_model(self.file, settings)

    def look(self) -> None:
        """Loads the file if it has changed. This can be slow, so the server calls it on another thread."""
        stamp = self._stamp()
        if stamp == self._seen:
            return
        self._seen, old = stamp, self.file.manifest  # A file that is still being written will change again.
        try:
            file = read_policy_file(self._path)
            if file.manifest.sha256 == old.sha256:
                return
            verified = open_verified(file, threads=self._settings.threads)
            report = require_fit(file.name, "the running policy", against_policy(self.file, verified), {})
            model = ServedPolicy(verified, self._settings)
        except (Error, MemoryError) as error:
            self.refused += 1
            logger.warning("Still serving policy %s. %s", old.id, str(error) or "The new one does not fit in memory.")
            return
        self.file, self.model = file, model
        logger.info("Now serving policy %s, in place of %s.", file.manifest.id, old.id)
        for finding in report.findings:
            if finding.level == "warning":
                logger.warning("%s", finding)

    def _stamp(self) -> object:
        try:
            paths = sorted(self._path.rglob("*")) if self._path.is_dir() else [self._path]
            return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, paths)]
        except OSError:
            return None
