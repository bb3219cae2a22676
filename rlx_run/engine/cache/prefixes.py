"""Pages of keys and values, shared among sequences that start alike, and kept after they end.

A full page is never written again, and so is shared as it is. Of any other, a sequence takes a
copy.

A hit shows in counts and in timing, so a stranger could guess a prompt one token at a time. A hit
therefore ends only where a page, an earlier prompt or its reply ended. Each salt has its own tree.
The rows of one job have one owner, and so they may part at any token.

A model may have other cache groups, which count against the same memory. A prompt then resumes
only where all of them can.
"""

import math
from collections import OrderedDict
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from rlx_run.backends.base import Backend
from rlx_run.backends.cache.group import CacheGroup, Occasion, Place
from rlx_run.backends.span import PAGE_TOKENS, Sequence
from rlx_run.engine.cache.disk import DiskCache
from rlx_run.engine.cache.folder import page_key, root_key
from rlx_run.engine.cache.tree import Lease, Node


class PrefixCache:
    def __init__(self, backend: Backend, disk: DiskCache | None) -> None:
        self._budget, self._groups, self._disk = backend.budget, backend.groups, disk
        self._store, self._others = backend.groups.pages.store, backend.groups.others
        for group in self._others:
            group.start_over(disk)
        self.in_use = self._most_in_use = 0
        # Least recently used first. A parent is used whenever its child is, so the first is a leaf.
        self.idle: OrderedDict[Node, None] = OrderedDict()
        self._roots = WeakValueDictionary[str, Node]()  # Each lives while something needs it.
        self.resize(self._budget.kv_tokens)

    def resize(self, tokens: int) -> None:
        """Leaves room for one sequence of so many tokens, and drops what is kept beyond that."""
        # Memory is counted in pages, of which an entry of another group takes its cost.
        others = sum(group.entries_for(tokens) * group.cost for group in self._others)
        self.tokens, self.capacity = tokens, tokens // PAGE_TOKENS + others if tokens else 0
        self._trim()

    @property
    def is_overdrawn(self) -> bool:
        """Whether running sequences hold more than its size."""
        return self._available() < 0

    @property
    def held_bytes(self) -> int:
        return (self.capacity - self._unused()) * self._groups.page_bytes

    def stats(self) -> dict[str, int]:
        stats = {
            "pages_in_use": self.in_use,
            "pages_kept": len(self.idle),
            "pages_allowed": self.capacity,
        }
        for group in self._groups.optional:
            stats |= {f"{group.NAME}_in_use": group.in_use, f"{group.NAME}_kept": len(group.kept)}
        return stats

    def can_run_another(self, multiple: int) -> bool:
        """Whether every group runs less than this multiple of the sequences that it should."""
        return all(group.in_use < multiple * group.most_running for group in self._others)

    def stops(self, lease: Lease, reply_start: int) -> list[int]:
        return [at for group in self._others for at in group.stops(lease.sequence, reply_start)]

    def peek(self, lease: Lease, tokens: list[int]) -> int:
        """How many of the first tokens are in full pages in memory."""
        return len(self._full_pages(lease, tokens)) * PAGE_TOKENS

    def open(self, lease: Lease, tokens: list[int], reusable: int) -> int | None:
        """Takes memory for the tokens, and returns how many of the first `reusable` it holds
        already. None if there is too little."""
        length = len(tokens)
        if not self._start(lease, self._full_pages(lease, tokens[:reusable]), length):
            return None
        found = self._find_pages(lease, tokens, reusable)
        for group in self._others:
            whole = group.resume(lease.sequence, lease.prefix(tokens, found))
            # Only the first may shorten the hit, since it cannot be taken back from a group.
            found = whole if whole == found or group is self._others[0] else 0
        self.grow(lease, length)
        return found

    def fork(self, lease: Lease, source: Lease, computed: int, length: int) -> int | None:
        """As `open`, for a sequence that starts with all that `source` has computed."""
        if not self._start(lease, source.nodes, length):
            return None
        self.grow(lease, length)
        for at in range(len(source.nodes), math.ceil(computed / PAGE_TOKENS)):
            self._store.write(lease.pages[at], self._store.read(source.pages[at]))
        self._groups.fork(source.sequence, lease.sequence, len(source.nodes))
        return computed

    def grow(self, lease: Lease, length: int) -> bool:
        """False, with nothing taken, if there are too few pages."""
        if not self._has_room(lease, length):
            return False
        while len(lease.pages) * PAGE_TOKENS < length:
            self._add_page(lease)
        for group in self._others:
            group.reserve(lease.sequence, length)
        self._trim()
        return True

    def publish(
        self, lease: Lease, tokens: list[int], computed: int, occasion: Occasion = "step"
    ) -> None:
        """Offers other sequences what this one has computed."""
        while (len(lease.nodes) + 1) * PAGE_TOKENS <= computed:
            self._share(lease, self._next_tokens(lease, tokens))
        for group in self._others:
            with suppress(MemoryError):
                group.keep(
                    lease.sequence, lease.prefix(tokens, computed), occasion, self._room(group)
                )
        self._trim()

    def close(self, lease: Lease, computed: list[int]) -> None:
        self.publish(lease, computed, length := len(computed))
        if length < lease.prompt_end:
            length -= length % PAGE_TOKENS
        elif rest := self._next_tokens(lease, computed):
            self._share(lease, rest)
        prefix = lease.prefix(computed, length)
        for group in self._others:
            group.keep(lease.sequence, prefix, "end", self._room(group))
        if self._disk:
            pages = [
                (place, node.page)
                for at, node in enumerate(lease.nodes)
                for place in prefix.places_of(at)
            ]
            others = {group: list(group.for_disk(prefix)) for group in self._others}
            self._disk.note_use({self._groups.pages: pages, **others})
        self.let_go(lease)
        self._trim()

    def let_go(self, lease: Lease) -> None:
        self.in_use -= len(lease.pages) - len(lease.nodes)
        for node in reversed(lease.nodes):
            node.users -= 1
            if node.users == 0:
                self.idle[node] = None
                self.in_use -= 1
        for group in self._others:
            group.in_use -= group.part(lease.sequence).reserved
        lease.sequence, lease.nodes = Sequence(), []

    def _root(self, lease: Lease) -> Node:
        lease.root = lease.root or self._roots.setdefault(
            lease.salt, Node(root_key(lease.salt), (), None)
        )
        return lease.root

    def _full_pages(self, lease: Lease, tokens: list[int]) -> list[Node]:
        nodes = [self._root(lease)]
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            if (node := nodes[-1].children.get(tuple(tokens[end - PAGE_TOKENS : end]))) is None:
                break
            nodes.append(node)
        return nodes[1:]

    def _start(self, lease: Lease, nodes: list[Node], length: int) -> bool:
        """False, with nothing taken, if the rest of `length` tokens would not fit after them."""
        self._root(lease)
        for node in nodes:
            self._hold(lease, node)
        if not self._has_room(lease, length):
            self.let_go(lease)
            return False
        return True

    def _find_pages(self, lease: Lease, tokens: list[int], reusable: int) -> int:
        while (start := len(lease.nodes) * PAGE_TOKENS) < reusable:
            wanted = self._next_tokens(lease, tokens)
            if (found := min(self._copy_best(lease, wanted), reusable - start)) < PAGE_TOKENS:
                return start + found
            self._share(lease, wanted)
        return reusable

    def _copy_best(self, lease: Lease, wanted: tuple[int, ...]) -> int:
        """Adds a page with as many of these tokens as any has, and returns their number."""
        parent = lease.node_after(len(lease.nodes))
        found, best = parent.best_child(wanted, lease.job)
        content = self._store.read(best.page) if best else None
        for count in range(len(wanted), found, -1):
            place = Place(parent.key, wanted[:count])
            if self._disk and (stored := self._disk.load(self._groups.pages, place)) is not None:
                found, content = count, stored
                break
        self._add_page(lease)  # which may be the very page that is copied
        if content is not None:
            self._store.write(lease.pages[-1], content)
        return found

    def _share(self, lease: Lease, tokens: tuple[int, ...]) -> None:
        """Turns the first of the lease's own pages into a node, unless there is one like it."""
        parent, at = lease.node_after(len(lease.nodes)), len(lease.nodes)
        if (node := parent.children.get(tokens)) is None:
            node = Node(
                page_key(parent.key, tokens), tokens, lease.pages[at], parent, job=lease.job
            )
            parent.children[tokens], self.idle[node] = node, None
        if 0 < (count := lease.prompt_end - at * PAGE_TOKENS) < len(tokens):
            parent.endings[tokens[:count]] = node
        self.in_use -= 1
        self._hold(lease, node)

    def _hold(self, lease: Lease, node: Node) -> None:
        if node.users == 0:
            del self.idle[node]
            self.in_use += 1
        node.users += 1
        at = len(lease.nodes)
        lease.pages[at : at + 1] = [node.page]
        lease.nodes.append(node)

    def _add_page(self, lease: Lease) -> None:
        """Memory grows to the budget's size for kept prompts, and past that only with use."""
        kept = self._budget.kept_tokens // PAGE_TOKENS if lease.cache_prompt else 0
        self._most_in_use = max(self._most_in_use, self.in_use + 1)
        is_full = self.in_use + len(self.idle) >= max(kept, self._most_in_use)
        if self.idle and (is_full or self._unused() <= 0):
            lease.pages.append(self._evict())
        else:
            lease.pages.append(self._store.new())
        self.in_use += 1

    def _evict(self) -> Any:
        oldest, _ = self.idle.popitem(last=False)
        if self._disk:
            self._disk.before_overwriting(oldest.page)
        assert oldest.parent
        for group in self._others:
            group.forget(Place(oldest.parent.key, oldest.tokens))
        oldest.detach()
        return oldest.page

    def _trim(self) -> None:
        """Drops what is kept, until all the groups fit together."""
        for group in self._others:
            group.trim(self._room(group))
        while self._unused() < 0:
            keeping = (group for group in self._others if group.kept)
            fullest = max(keeping, key=lambda group: group.spare * group.cost, default=None)
            if fullest and (fullest.spare * fullest.cost > len(self.idle) or not self.idle):
                fullest.trim(len(fullest.kept) - 1)
            elif self.idle:
                self._evict()
            else:
                break

    def _room(self, group: CacheGroup[Any]) -> int:
        return min(group.most_kept, self._available() // group.cost)

    def _has_room(self, lease: Lease, length: int) -> bool:
        others = sum(group.needed(lease.sequence, length) * group.cost for group in self._others)
        return math.ceil(length / PAGE_TOKENS) - len(lease.pages) + others <= self._available()

    def _available(self) -> int:
        """The memory that no running sequence holds."""
        return (
            self.capacity - self.in_use - sum(group.in_use * group.cost for group in self._others)
        )

    def _unused(self) -> int:
        kept = sum(len(group.kept) * group.cost for group in self._others)
        return self._available() - len(self.idle) - kept

    def _next_tokens(self, lease: Lease, tokens: list[int]) -> tuple[int, ...]:
        start = len(lease.nodes) * PAGE_TOKENS
        return tuple(tokens[start : start + PAGE_TOKENS])
