"""Loads and unloads models under one budget of memory, on one pool of threads.

Each model is planned as if it were alone, so a reply never depends on what else is loaded. A
request waits until there is room for its model and for its longest sequence. The memory that is
left over lets requests share steps, and keeps finished prompts.
"""

import asyncio
import gc
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from rlx_run.backends.budget import BASE_BYTES
from rlx_run.backends.resources import Resources
from rlx_run.backends.threads import ThreadPool
from rlx_run.checkpoint.locate import without_downloads
from rlx_run.engine.engine import TOTALS
from rlx_run.errors import Message, RlxError, log
from rlx_run.machine import usable_memory
from rlx_run.progress import Progress, silent
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.server.models.entry import Entry

PINNED_TOKENS = 512  # A model that stays loaded always has room for a text of this length.


@dataclass(eq=False)
class Resident:
    entry: Entry
    loading: Future[LlamaBaseRunner]
    size: int  # with no sequence
    is_pinned: bool = False
    has_encoder: bool = False  # It is loaded for the first picture, and is then part of `size`.
    least: int = 0  # bytes for sequences that it always has
    holds: list["Hold"] = field(default_factory=list)

    @property
    def runner(self) -> LlamaBaseRunner | None:
        is_loaded = self.loading.done() and not self.loading.exception()
        return self.loading.result() if is_loaded else None

    @property
    def floor(self) -> int:
        """Its sequences can take turns, so only the longest must fit."""
        return max([self.least, *(need for hold in self.holds for need in hold.needs)])

    @property
    def is_idle(self) -> bool:
        return not (self.holds or self.is_pinned) and self.loading.done()


@dataclass(eq=False)
class Hold:
    """Keeps a model loaded for one request."""

    entry: Entry
    needs: Sequence[int] = ()  # the bytes of each of its sequences
    resident: Resident | None = None
    encoder_bytes: int = 0  # of the image encoder, if it has pictures

    @property
    def runner(self) -> LlamaBaseRunner:
        assert self.resident
        return self.resident.loading.result()


class Residency:
    """Only the event loop's thread may call, once the server runs."""

    def __init__(self, threads: int | None = None, max_memory_gb: float | None = None) -> None:
        self._pool, self._free = ThreadPool(threads), usable_memory()
        self._max_memory_gb = max_memory_gb
        self._total = min(self._free, (max_memory_gb or math.inf) * 1e9)
        self._residents = OrderedDict[Hashable, Resident]()  # least recently used first
        # One thread loads and unloads in order, so memory is free before it is taken again.
        self._loader = ThreadPoolExecutor(1, "rlx-loader")
        self._unloading: Future[None] | None = None
        self._line, self._changed = asyncio.Lock(), asyncio.Event()
        self.totals = Counter[str]()  # with those of the models that were unloaded

    def __enter__(self) -> "Residency":
        return self

    def __exit__(self, *exception: object) -> None:
        self._loader.shutdown(cancel_futures=True)
        for _, runner in self.loaded():
            runner.close()

    def loaded(self) -> list[tuple[Entry, LlamaBaseRunner]]:
        residents = [one for one in self._residents.values() if not one.loading.cancelled()]
        return [(one.entry, runner) for one in residents if (runner := one.runner)]

    def load_now(
        self, entry: Entry, progress: Progress = silent, pin: bool = False
    ) -> LlamaBaseRunner:
        """Before the server runs. Pinned models come first, since the others plan around them."""
        self._check_fits(entry)
        loaded = Future[LlamaBaseRunner]()
        loaded.set_result(runner := self._load(entry, progress))
        resident = self._residents[entry.key] = Resident(entry, loaded, _size(entry))
        if pin:
            resident.is_pinned, resident.size = True, entry.card.loaded_bytes
            resident.least = runner.cache_memory.needed_for(PINNED_TOKENS)
        self._share_memory()
        return runner

    async def acquire(self, hold: Hold) -> None:
        """Returns once its model is loaded and its needs fit. Call it again if they grow.

        If it must then wait, its model may be unloaded meanwhile, and so be another runner after.
        """
        self._check_fits(hold.entry)
        resident = self._residents.get(hold.entry.key)
        may_pass = hold.resident or (resident and resident.is_pinned) or not self._line.locked()
        if not (may_pass and self._try(hold)):
            self.release(hold)  # two that waited with their models held could wait for ever
            async with self._line:  # nobody overtakes it, or a busy model would never be idle
                while not self._try(hold):
                    self._changed.clear()
                    await self._changed.wait()
        assert hold.resident
        for work in (self._unloading if hold.needs else None, hold.resident.loading):
            if work and not work.done():
                work.add_done_callback(
                    partial(_wake, asyncio.get_running_loop(), done := asyncio.Event())
                )
                await done.wait()
        hold.resident.loading.result()  # which raises if it failed
        self._share_memory()

    def release(self, hold: Hold) -> None:
        if resident := hold.resident:
            resident.holds.remove(hold)
            hold.resident = None
            self._changed.set()

    def unload(self, entry: Entry) -> None:
        """Only if no request uses it."""
        if (resident := self._residents.get(entry.key)) and resident.is_idle:
            self._evict(resident)

    def _pinned_bytes(self) -> int:
        return sum(one.size + one.least for one in list(self._residents.values()) if one.is_pinned)

    def _check_fits(self, entry: Entry) -> None:
        """So that no model is unloaded, and nobody waits, for one that could never be loaded."""
        needed, pinned = entry.card.least_bytes, self._pinned_bytes()
        given = min(
            filter(None, (entry.options.max_memory_gb, self._max_memory_gb)), default=math.inf
        )
        if entry.key in self._residents or needed + pinned <= min(self._free, given * 1e9):
            return
        limit = Message("{:.2f} GB is free", self._free / 1e9)
        if given * 1e9 <= self._free:
            limit = Message("{max_memory_gb} is {:g}", given)
        beside = f" beside {pinned / 1e9:.2f} GB for the models that stay loaded" * bool(pinned)
        problem = "{} needs {:.2f} GB of memory{}, and {}"
        raise RlxError(Message(problem, entry.name, math.ceil(needed / 1e7) / 100, beside, limit))

    def _try(self, hold: Hold) -> bool:
        """Makes room by unloading idle models, if that is enough."""
        for failed in [
            one for one in self._residents.values() if one.loading.done() and not one.runner
        ]:
            del self._residents[failed.entry.key]
        own = self._residents.get(key := hold.entry.key)
        others = [one for one in self._residents.values() if one is not own]
        size = own.size if own else _size(hold.entry)
        if not (own and own.has_encoder):
            size += hold.encoder_bytes
        wanted = size + max([own.floor if own else 0, *hold.needs])

        def fits(beside: list[Resident]) -> bool:
            taken = sum(one.size + one.floor for one in beside)
            if own and own.is_pinned and wanted == own.size + own.least:
                return True
            return _are_all_pinned(beside) or wanted + taken <= self._total

        if not fits([one for one in others if not one.is_idle]):
            return False
        while not fits(others):
            others.remove(oldest := next(one for one in others if one.is_idle))
            self._evict(oldest)
        if own is None:
            own = self._residents[key] = Resident(hold.entry, Future(), _size(hold.entry))
            self._share_memory()  # the others' caches shrink before it is loaded
            own.loading = self._loader.submit(self._load, hold.entry)
            own.loading.add_done_callback(partial(_wake, asyncio.get_running_loop(), self._changed))
        own.size, own.has_encoder = size, own.has_encoder or hold.encoder_bytes > 0
        if hold.resident is None:
            hold.resident = own
            own.holds.append(hold)
        self._residents.move_to_end(key)
        return True

    def _share_memory(self) -> None:
        """Running sequences come first, and then the prompts that are kept, the newest first."""
        residents = list(reversed(self._residents.values()))
        memories = {one: runner.cache_memory for one in residents if (runner := one.runner)}
        shares: dict[Resident, float] = {one: one.floor for one in residents}
        left = max(0.0, self._total - sum(one.size + one.floor for one in residents))
        running = [(one, sum(sum(hold.needs) for hold in one.holds)) for one in memories]
        for one, wanted in running + [(one, memory.held) for one, memory in memories.items()]:
            more = min(left, max(0, wanted - shares[one]))
            shares[one], left = shares[one] + more, left - more
        writers = [one for one in residents if one.entry.card.use == "generate"] or residents
        for one, memory in memories.items():
            share = shares[one] + (left / len(writers) if one in writers else 0)
            is_alone = not one.is_pinned and _are_all_pinned([o for o in residents if o is not one])
            memory.limit(math.inf if is_alone else share)

    def _load(self, entry: Entry, progress: Progress = silent) -> LlamaBaseRunner:
        pinned, limits = self._pinned_bytes(), (entry.options.max_memory_gb, self._max_memory_gb)
        limit = min(filter(None, limits), default=None)
        options = replace(entry.options, max_memory_gb=limit and max(limit - pinned / 1e9, 1e-9))
        with without_downloads():
            runner = LlamaBaseRunner(
                entry.open(), options, progress, Resources(self._pool, self._free - pinned)
            )
        self.totals["model_loads"] += 1
        if progress is silent:
            log.info("loaded %s", entry.name)
        return runner

    def _evict(self, resident: Resident) -> None:
        del self._residents[resident.entry.key]
        if runner := resident.runner:
            self.totals.update({name: n for name, n in runner.stats().items() if name in TOTALS})
            self._unloading = self._loader.submit(_close, runner)
            log.info("unloaded %s", resident.entry.name)


def _are_all_pinned(others: list[Resident]) -> bool:
    """Beside only these, a model's own plan holds, which may leave weights in their file."""
    return all(one.is_pinned and one.floor == one.least for one in others)


def _size(entry: Entry) -> int:
    return BASE_BYTES + entry.card.loaded_bytes


def _close(runner: LlamaBaseRunner) -> None:
    runner.cache_memory.limit(0)  # a finished request may still refer to the tree of pages
    runner.close()
    gc.collect()


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event, finished: object) -> None:
    with suppress(RuntimeError):  # the loop has stopped
        loop.call_soon_threadsafe(event.set)
