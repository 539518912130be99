"""Memory budgeting: what a strategy or a market component requires, and what the process has."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import attrs
import psutil

from strategies._utils.arrays import BATCH_CELLS

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# Peak bytes, by the scenario key or parameter that the user can lower to reduce them.
MemoryRequirements = Mapping[str, float]


@attrs.frozen(kw_only=True)
class RunSize:
    """The expected size of a run, estimated from its scenario.

    Attributes:
        consumers: The number of consumers.
        items: The number of items.
        visitors: The number of visitors in one step.
        slate: The number of positions on a slate.
        steps: The number of steps.
        purchases: The total number of purchases, including prior purchases.
        item_pairs: The sum over consumers of the square of their purchase count.
        rated: Whether purchases have ratings.
        categories: The number of item categories.
        dimensions: The length of one consumer's taste vector.
        listed_features: The maximum number of item features built from a shop's item file.
    """

    consumers: int
    items: int
    visitors: float
    slate: int
    steps: int = 1
    purchases: float
    item_pairs: float
    rated: bool = True
    categories: int = 0
    dimensions: int = 0
    listed_features: int = 0

    @property
    def items_bought(self) -> float:
        """The expected number of distinct items with a purchase."""
        return estimate_distinct_count(self.purchases, self.items)

    @property
    def impressions_read(self) -> MemoryRequirements:
        """The memory that the history requires once a strategy reads `history.impressions`."""
        return {"steps or site.slate": 75 * self.visitors * self.slate * self.steps}

    @property
    def batch_cells(self) -> float:
        """The number of cells in one batch of a visitors-by-items matrix."""
        return min(self.visitors * self.items, max(BATCH_CELLS, self.items))


def get_memory_requirements(component: object, size: RunSize) -> MemoryRequirements:
    """Return `component.memory_needs(size)`. Without that method, its memory is negligible."""
    method = getattr(component, "memory_needs", None)
    return method(size) if method else {}


def sum_requirements(*requirements: MemoryRequirements) -> MemoryRequirements:
    """Sum memory requirements key by key."""
    total: Counter[str] = Counter()
    for bytes_by_key in requirements:
        total.update(bytes_by_key)
    return total


def estimate_distinct_count(sample_size: float, population_size: float) -> float:
    """Return the expected number of distinct values in a uniform sample with replacement."""
    if not population_size:
        return 0.0
    return -population_size * math.expm1(-sample_size / population_size)


def get_memory_limit() -> int:
    """Return the minimum of physical memory, any container limit and `ulimit -v`, in bytes."""
    physical_memory = psutil.virtual_memory().total
    return min([physical_memory, *_iter_cgroup_limits(), *_iter_address_space_limits()])


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, in cgroup v1 or v2."""
    lines = (
        PROCESS_CGROUP_FILE.read_text("utf-8").splitlines() if PROCESS_CGROUP_FILE.exists() else []
    )
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            filename = "memory.limit_in_bytes" if controllers else "memory.max"
            process_group = PurePosixPath(path.lstrip("/"))
            for group in process_group, *process_group.parents:
                # A container may hide the group, and an unlimited group's file holds "max".
                with suppress(OSError, ValueError):
                    yield int((CGROUP_ROOT / controllers / group / filename).read_bytes())


def _iter_address_space_limits() -> Iterator[int]:
    if sys.platform == "linux":  # no other system enforces RLIMIT_AS
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            # Libraries and threads reserve address space that never becomes resident.
            usage = process.memory_info()
            yield max(0, limit - (usage.vms - usage.rss))
