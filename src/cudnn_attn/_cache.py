"""The plan cache: bounded, least recently used, and shared by all threads and backends."""

import logging
import threading
import time
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from . import _misses, _profiler
from ._backends import Plan, Spec
from ._cuda import is_capturing
from ._errors import PlanMissError, RebuildWarning
from ._misses import Cause, Need
from ._request import REMEMBERED_CALLS
from ._threads import release_after_fork
from ._workspace import allocator

# One field has to cause this many builds, and this much waiting, to earn a warning.
NAGGING_BUILDS, NAGGING_SECONDS = 16, 0.5

_log = logging.getLogger("cudnn_attn")


@dataclass
class CacheStats:
    """The cache's counters at one moment, since the last ``plan_cache.clear()``."""

    hits: int = 0
    misses: int = 0
    builds: int = 0
    disk_loads: int = 0
    evictions: int = 0
    size: int = 0
    capacity: int = 0
    build_seconds: float = 0.0
    peak_workspace_bytes: int = 0


@dataclass(eq=False, slots=True)
class Entry:
    spec: Spec
    plan: Plan
    need: Need  # of the call that missed
    cause: Cause
    seconds: float
    asked_for: bool  # built ahead of time, so that even its first use is a hit
    last_used: int
    uses: int = 0


class PlanCache:
    def __init__(self, capacity: int = 256) -> None:
        self._capacity = capacity
        self._entries: dict[Spec, Entry] = {}
        self._by_recipe: dict[Hashable, list[Entry]] = {}
        self._evicted: deque[int] = deque(maxlen=REMEMBERED_CALLS)  # hashes of specs
        self._counts = CacheStats()
        self._clock = 0
        self._freezes = 0
        self._blamed: Counter[str] = Counter()
        self._blamed_seconds: dict[str, float] = {}
        self._warned: set[str] = set()
        self._lock = release_after_fork(threading.Lock())
        # cuDNN does not overlap builds, so one lock loses nothing. Hits never wait for it.
        self._build_lock = release_after_fork(threading.RLock())
        # These three serve _selection. Routes hold plans, so they go whenever the plans change.
        self._routes: dict[Hashable, Any] = {}
        self._history: OrderedDict[Hashable, Any] = OrderedDict()
        self._before_freezing: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"<plan_cache: {stats.size} of {stats.capacity} plans, {stats.hits} hits, "
            f"{stats.misses} misses{', frozen' * bool(self._freezes)}>"
        )

    def stats(self) -> CacheStats:
        """A snapshot of the counters."""
        with self._lock:
            return replace(
                self._counts,
                size=len(self._entries),
                capacity=self._capacity,
                peak_workspace_bytes=allocator.peak_bytes,
            )

    def report(self) -> str:
        """A table with a row for each cached plan, oldest first, and what made it a miss."""
        from tabulate import tabulate

        rows = [
            (
                entry.need.backend,
                entry.need.which,
                entry.uses,
                f"{entry.seconds * 1000:.0f} ms{' from disk' * entry.plan.from_disk}",
                entry.cause.text,
                _misses.summary(entry.need.request, entry.spec.sizes),
            )
            for entry in self._all()
        ]
        return tabulate(rows, ("backend", "pass", "uses", "build time", "why it missed", "plan"))

    def clear(self) -> None:
        """Drop every plan from memory and zero the counters. The disk cache stays."""
        with self._lock:
            self._entries, self._by_recipe, self._routes = {}, {}, {}
            self._history, self._counts = OrderedDict(), CacheStats()
            self._blamed, self._blamed_seconds, self._warned = Counter(), {}, set()
            self._evicted.clear()
            allocator.reset_peak()

    def resize(self, n: int) -> None:
        """Keep at most ``n`` plans, dropping the least recently used."""
        if isinstance(n, bool) or not isinstance(n, int):
            raise TypeError(f"n must be an integer, got {n!r}")
        if n < 1:
            raise ValueError(f"n must be at least 1, got {n}")
        with self._lock:
            self._capacity = n
            self._evict()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Forbid builds in every thread. A call takes any cached plan that covers it, or raises.

        Entering builds a general plan for the dense and padded shapes that have only exact ones,
        so that warming up the largest batch is enough for those too.
        """
        with self._build_lock:
            if not self._freezes:
                self._before_freezing()
            self._freezes += 1
        try:
            yield
        finally:
            with self._build_lock:
                self._freezes -= 1

    def _all(self) -> list[Entry]:
        with self._lock:
            return list(self._entries.values())

    def _use(self, entry: Entry) -> None:
        # No lock: the interpreter does not switch threads within these statements.
        self._counts.hits += entry.uses > 0 or entry.asked_for
        self._clock += 1
        entry.uses += 1
        entry.last_used = self._clock

    def _get(
        self, spec: Spec, need: Need, build: Callable[[Spec, Need], Plan], asked_for: bool
    ) -> Entry:
        """The plan for ``spec``, built for ``need`` if it is missing."""
        if entry := self._entries.get(spec):
            return entry
        with self._build_lock:
            if entry := self._entries.get(spec):
                return entry
            self._counts.misses += 1
            cause = _misses.cause(need, (entry.need for entry in self._all()))
            if hash(spec) in self._evicted:
                cause = _misses.EVICTED
            self._refuse_if_barred(need, cause)
            start = time.perf_counter()
            with _profiler.marked(f"build {need.backend} {need.which}"):
                plan = build(spec, need)
            seconds = time.perf_counter() - start
            entry = Entry(spec, plan, need, cause, seconds, asked_for, self._clock)
            self._add(entry)
            _log_build(entry)
            if not asked_for:
                self._blame(entry)
            return entry

    def _refuse_if_barred(self, need: Need, cause: Cause) -> None:
        missing = f"no cached plan covers the {need.which} of this call ({cause.text})"
        if self._freezes:
            raise PlanMissError(
                f"the plan cache is frozen, and {missing}: run the largest such call, or "
                "cudnn_attn.plan, before plan_cache.frozen()"
            )
        if need.backend != "torch" and is_capturing(need.request.device):
            raise PlanMissError(
                f"{missing}, and none can be built during CUDA graph capture: run it once, "
                "backward included, before capturing"
            )

    def _add(self, entry: Entry) -> None:
        with self._lock:
            self._counts.builds += not entry.plan.from_disk
            self._counts.disk_loads += entry.plan.from_disk
            self._counts.build_seconds += entry.seconds
            self._entries[entry.spec] = entry
            self._evict()

    def _evict(self) -> None:
        # The sort is stable, so a new entry outlasts the one that was used just before it.
        surplus = max(len(self._entries) - self._capacity, 0)
        for entry in sorted(self._entries.values(), key=lambda entry: entry.last_used)[:surplus]:
            del self._entries[entry.spec]
            self._evicted.append(hash(entry.spec))
        self._counts.evictions += surplus
        by_recipe: dict[Hashable, list[Entry]] = {}
        for entry in self._entries.values():
            by_recipe.setdefault(entry.spec.recipe, []).append(entry)
        self._by_recipe, self._routes = by_recipe, {}

    def _blame(self, entry: Entry) -> None:
        for field in entry.cause.fields:
            self._blamed[field] += 1
            seconds = self._blamed_seconds[field] = (
                self._blamed_seconds.get(field, 0) + entry.seconds
            )
            nags = self._blamed[field] >= NAGGING_BUILDS and seconds >= NAGGING_SECONDS
            if nags and field not in self._warned:
                self._warned.update(entry.cause.fields)
                warnings.warn(
                    f"attention has stalled {self._blamed[field]} times, for {seconds:.1f} s, to "
                    f"build a plan because of {field} (last: {entry.cause.text}). "
                    "plan_cache.report() lists the plans.",
                    RebuildWarning,
                    stacklevel=2,
                )


def _log_build(entry: Entry) -> None:
    _log.info(
        "%s a %s %s plan in %.0f ms (%s): %s",
        "loaded" if entry.plan.from_disk else "built",
        *(entry.need.backend, entry.need.which, entry.seconds * 1000, entry.cause.text),
        _misses.summary(entry.need.request, entry.spec.sizes),
    )


plan_cache = PlanCache()
