"""How much host memory this process may allocate."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS_DIRECTORY = Path("/proc/self")
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# `ulimit` also counts mappings that are mostly untouched: SciPy's libraries, BLAS's buffers, and
# each thread's stack and heap. A first fit on two threads maps about this much of those.
RESERVED_BYTES = 300 << 20


def get_available_host_memory() -> float:
    """Return the physical memory in bytes, or what a cgroup or `ulimit` leaves, if less."""
    if os.name != "posix":
        return math.inf
    page_size = os.sysconf("SC_PAGE_SIZE")
    available = [os.sysconf("SC_PHYS_PAGES") * page_size]
    if sys.platform == "linux" and (statm := _read_text_or_empty(PROCESS_DIRECTORY / "statm")):
        import resource

        mapped, resident, file_backed, _, _, data, _ = (int(n) * page_size for n in statm.split())
        for resource_id, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
            if (limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
                available.append(limit - used - RESERVED_BYTES)
        # The kernel evicts file-backed pages before it kills a process.
        available += [limit - (resident - file_backed) for limit in _read_cgroup_memory_limits()]
    return max(min(available), 0)


def _read_cgroup_memory_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, in cgroups v1 or v2."""
    for line in _read_text_or_empty(PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(path.lstrip("/"))
        for directory in (group, *group.parents):
            limit = _read_text_or_empty(CGROUP_DIRECTORY / controllers / directory / file_name)
            if limit.isdigit():
                yield int(limit)


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
