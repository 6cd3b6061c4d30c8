"""The fast paths that this process has given up, for the log and the worker's metrics."""

import logging

FALLBACKS: set[str] = set()

logger = logging.getLogger(__name__)


def fall_back(path: str, error: Exception) -> None:
    # A compiler's message begins with the source, and ends with the fault.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    reason = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
    FALLBACKS.add(path)
    logger.warning("Using the plain, slower path for %s. %s: %s", path, type(error).__name__, reason[:300])
