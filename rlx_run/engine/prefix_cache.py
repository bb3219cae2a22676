"""Pages of keys and values, shared among sequences that start alike, and kept after they end.

Pages form a tree: each holds the tokens that follow those of its parent. A full page is never
written again, and so is shared as it is. Of any other, a sequence takes a copy.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlx_run.backends.base import Backend
from rlx_run.backends.budget import PAGE_TOKENS
from rlx_run.engine.cache_folder import common_length, page_key
from rlx_run.engine.disk_cache import DiskCache, Entry


@dataclass(eq=False)
class Node:
    key: bytes
    tokens: tuple[int, ...]
    page: Any
    siblings: dict[tuple[int, ...], "Node"]  # its parent's children
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    users: int = 0


@dataclass(eq=False)
class Lease:
    """The pages of one sequence. The first are those of `nodes`, and the rest its own."""

    cache_prompt: bool  # whether memory is worth spending to keep other prompts meanwhile
    pages: list[Any] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    expected: int | None = None  # tokens that the cache held when the sequence began to wait


class PrefixCache:
    def __init__(self, backend: Backend, disk: DiskCache | None) -> None:
        self._backend, self._disk = backend, disk
        self.capacity = backend.budget.kv_tokens // PAGE_TOKENS
        self.in_use = self._most_in_use = 0
        # Least recently used first. A parent is used whenever its child is, so the first is a leaf.
        self.idle: OrderedDict[Node, None] = OrderedDict()
        self._root = Node(b"", (), None, {})

    def peek(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens are in full pages in memory."""
        return len(self._full_pages(tokens)) * PAGE_TOKENS

    def open(self, lease: Lease, reusable: Sequence[int], length: int) -> int | None:
        """Takes pages for `length` tokens, and returns how many of the first, `reusable`, they
        hold already. None if there are too few pages."""
        if not self._start(lease, self._full_pages(reusable), length):
            return None
        while wanted := self._next_tokens(lease, reusable):
            if (found := self._copy_best(lease, wanted)) < PAGE_TOKENS:
                self.grow(lease, length)
                return len(lease.nodes) * PAGE_TOKENS + found
            self._share(lease, wanted)
        self.grow(lease, length)
        return len(lease.nodes) * PAGE_TOKENS

    def fork(self, lease: Lease, source: Lease, computed: int, length: int) -> int | None:
        """As `open`, for a sequence that starts with all that `source` has computed."""
        if not self._start(lease, source.nodes, length):
            return None
        self.grow(lease, length)
        for at in range(len(source.nodes), math.ceil(computed / PAGE_TOKENS)):
            self._backend.write_page(lease.pages[at], self._backend.read_page(source.pages[at]))
        return computed

    def grow(self, lease: Lease, length: int) -> bool:
        """False, with nothing taken, if there are too few pages."""
        if not self._has_room(lease, length):
            return False
        while len(lease.pages) * PAGE_TOKENS < length:
            self._add_page(lease)
        return True

    def publish(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Offers other sequences the pages that this one has filled."""
        while (len(lease.nodes) + 1) * PAGE_TOKENS <= computed:
            self._share(lease, self._next_tokens(lease, tokens))

    def close(self, lease: Lease, computed: Sequence[int]) -> None:
        self.publish(lease, computed, len(computed))
        if rest := self._next_tokens(lease, computed):
            self._share(lease, rest)
        nodes = lease.nodes
        self.let_go(lease)
        if self._disk:
            parents = [self._root, *nodes]
            self._disk.note_use(
                [Entry(p.key, n.tokens, n.page) for p, n in zip(parents, nodes, strict=False)]
            )

    def let_go(self, lease: Lease) -> None:
        self.in_use -= len(lease.pages) - len(lease.nodes)
        for node in reversed(lease.nodes):
            node.users -= 1
            if node.users == 0:
                self.idle[node] = None
                self.in_use -= 1
        lease.pages, lease.nodes = [], []

    def _full_pages(self, tokens: Sequence[int]) -> list[Node]:
        nodes = [self._root]
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            if (node := nodes[-1].children.get(tuple(tokens[end - PAGE_TOKENS : end]))) is None:
                break
            nodes.append(node)
        return nodes[1:]

    def _start(self, lease: Lease, nodes: list[Node], length: int) -> bool:
        """False, with nothing taken, if the rest of `length` tokens would not fit after them."""
        for node in nodes:
            self._hold(lease, node)
        if not (fits := self._has_room(lease, length)):
            self.let_go(lease)
        return fits

    def _copy_best(self, lease: Lease, wanted: tuple[int, ...]) -> int:
        """Adds a page with as many of these tokens as any has, and returns their number."""
        parent = self._last(lease)
        best = max(
            parent.children.values(), key=lambda n: common_length(n.tokens, wanted), default=parent
        )
        found = common_length(best.tokens, wanted) if best is not parent else 0
        content = self._backend.read_page(best.page) if found else None
        if self._disk and (stored := self._disk.load(parent.key, wanted, more_than=found)):
            found, content = stored
        self._add_page(lease)  # which may be the very page that is copied
        if content is not None:
            self._backend.write_page(lease.pages[-1], content)
        return found

    def _share(self, lease: Lease, tokens: tuple[int, ...]) -> None:
        """Turns the first of the lease's own pages into a node, unless there is one like it."""
        parent, at = self._last(lease), len(lease.nodes)
        if (node := parent.children.get(tokens)) is None:
            node = Node(page_key(parent.key, tokens), tokens, lease.pages[at], parent.children)
            parent.children[tokens], self.idle[node] = node, None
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
        kept = self._backend.budget.kept_tokens // PAGE_TOKENS if lease.cache_prompt else 0
        self._most_in_use = max(self._most_in_use, self.in_use + 1)
        if self.idle and self.in_use + len(self.idle) >= max(kept, self._most_in_use):
            oldest, _ = self.idle.popitem(last=False)
            if self._disk:
                self._disk.before_overwriting(oldest.page)
            lease.pages.append(oldest.siblings.pop(oldest.tokens).page)
        else:
            lease.pages.append(self._backend.new_page())
        self.in_use += 1

    def _has_room(self, lease: Lease, length: int) -> bool:
        return math.ceil(length / PAGE_TOKENS) - len(lease.pages) <= self.capacity - self.in_use

    def _last(self, lease: Lease) -> Node:
        return lease.nodes[-1] if lease.nodes else self._root

    def _next_tokens(self, lease: Lease, tokens: Sequence[int]) -> tuple[int, ...]:
        start = len(lease.nodes) * PAGE_TOKENS
        return tuple(tokens[start : start + PAGE_TOKENS])
