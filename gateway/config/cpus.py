"""How many processors this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    """How many processors this process may keep busy, within its cgroup's quota.

    A container sees all of its host's processors, and is paused whenever its threads overspend its quota.
    """
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # Version 2 of cgroups, then 1.
        # Without a quota the files are missing, or say "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in (_CGROUP / file).read_text().split())
            if quota > 0:
                return min(visible_cpus(), math.ceil(quota / period))
    return visible_cpus()
