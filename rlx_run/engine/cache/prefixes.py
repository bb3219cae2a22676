"""Pages of keys and values, shared among sequences that start alike, and kept after they end.

Pages form a tree: each holds the tokens that follow those of its parent. A full page is never
written again, and so is shared as it is. Of any other, a sequence takes a copy.

A hit shows in counts and in timing, so a stranger could guess a prompt one token at a time. A hit
therefore ends only where a page, an earlier prompt or its reply ended. Each salt has its own tree.

A model with recurrent layers can go on only from where a state was saved as well. One with a
sliding window can go on only from where a window was kept. Both count against the same memory.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from rlx_run.backends.base import Backend, add_state
from rlx_run.backends.kv_size import PAGE_TOKENS
from rlx_run.backends.sequence import Sequence
from rlx_run.engine.cache.disk import DiskCache, Entry
from rlx_run.engine.cache.folder import page_key, root_key
from rlx_run.engine.kept_windows import KeptWindows, copy_of
from rlx_run.engine.saved_states import Place, SavedStates


@dataclass(eq=False)
class Node:
    key: bytes
    tokens: tuple[int, ...]
    page: Any
    parent: "Node | None" = None
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    # The children in which a prompt ended, by their tokens up to that end.
    endings: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    users: int = 0

    def matches(self, tokens: tuple[int, ...]) -> Iterator[tuple[int, "Node"]]:
        """The children that hold the first of these tokens, and how many. The longest is first."""
        for count in range(len(tokens), 0, -1):
            for listed in (self.children, self.endings):
                if node := listed.get(tokens[:count]):
                    yield count, node

    def detach(self) -> None:
        assert self.parent
        del self.parent.children[self.tokens]
        for count in range(1, len(self.tokens)):
            if self.parent.endings.get(self.tokens[:count]) is self:
                del self.parent.endings[self.tokens[:count]]


@dataclass(eq=False)
class Lease:
    """The memory of one sequence. Its first pages are those of `nodes`, and the rest its own."""

    cache_prompt: bool  # whether memory is worth spending to keep other prompts meanwhile
    salt: str = ""
    prompt_end: int = 0  # a sequence that holds so many of its first tokens may reuse them all
    root: Node | None = None
    sequence: Sequence = field(default_factory=Sequence)
    nodes: list[Node] = field(default_factory=list)
    expected: int | None = None  # tokens that the cache held when the sequence began to wait
    # For a recurrent model: the saved state that it began from, and how many of its first tokens it
    # shares with an earlier prompt that is no earlier turn of its own conversation.
    resumed_from: Place | None = None
    shared: int = 0
    # For a sliding window: the pages set aside, and by their numbers, those to keep for others.
    window_pages: int = 0
    worth_keeping: tuple[range, ...] = ()
    offered: int = 0

    @property
    def pages(self) -> list[Any]:
        return self.sequence.pages

    def renewed(self) -> "Lease":
        """One on the same terms, with no memory."""
        return Lease(self.cache_prompt, self.salt, self.prompt_end)


class PrefixCache:
    def __init__(self, backend: Backend, disk: DiskCache | None) -> None:
        self._backend, self._disk = backend, disk
        budget = backend.budget
        # Memory is counted in ordinary pages, of which a state or a window's page takes so many.
        self._state_pages, self._window = budget.state_pages, budget.window
        self._window_cost = math.ceil(self._window.page_bytes / budget.kv_size.page_bytes)
        self.capacity = budget.kv_tokens // PAGE_TOKENS + self._state_pages
        self.capacity += self._window.pages_held(budget.kv_tokens) * self._window_cost
        self.in_use = self._most_in_use = self.states_in_use = self.window_pages_in_use = 0
        self.saved, self.windows = SavedStates(disk), KeptWindows(self._window, disk)
        # Least recently used first. A parent is used whenever its child is, so the first is a leaf.
        self.idle: OrderedDict[Node, None] = OrderedDict()
        self._roots = WeakValueDictionary[
            str, Node
        ]()  # each lives while a page or a lease needs it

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
        if self._state_pages:
            found = self._find_state(lease, tokens[:found])
        if self._window.tokens:
            whole = self.windows.resume(lease, self._root(lease), tokens, found)
            found = whole if whole == found or not self._state_pages else 0
        self.grow(lease, length)
        return found

    def fork(self, lease: Lease, source: Lease, computed: int, length: int) -> int | None:
        """As `open`, for a sequence that starts with all that `source` has computed."""
        if not self._start(lease, source.nodes, length):
            return None
        self.grow(lease, length)
        for at in range(len(source.nodes), math.ceil(computed / PAGE_TOKENS)):
            self._backend.write_page(lease.pages[at], self._backend.read_page(source.pages[at]))
        for at, page in source.sequence.window_pages.items():
            lease.sequence.window_pages[at] = page if at < len(source.nodes) else copy_of(page)
        if (parent := source.sequence).state is not None:
            lease.sequence.restore(parent.state, parent.settled, parent.journaled)
        return computed

    def grow(self, lease: Lease, length: int) -> bool:
        """False, with nothing taken, if there are too few pages."""
        if not self._has_room(lease, length):
            return False
        while len(lease.pages) * PAGE_TOKENS < length:
            self._add_page(lease)
        self.window_pages_in_use += (more := self._window_pages_lacking(lease, length))
        lease.window_pages += more
        self._trim()
        return True

    def publish(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Offers other sequences the pages that this one has filled."""
        while (len(lease.nodes) + 1) * PAGE_TOKENS <= computed:
            self._share(lease, self._next_tokens(lease, tokens))
        if self._window.tokens:
            self.windows.offer(lease, computed // PAGE_TOKENS)
            self._trim()

    def save_state(self, lease: Lease, tokens: list[int], begins_reply: bool) -> None:
        """Keeps a copy of the state, if there is room. The lease has computed these tokens."""
        sequence, most = lease.sequence, self._most_saved()
        if sequence.state is None or not 0 < sequence.settled <= len(tokens):
            return  # its step has failed
        if begins_reply and lease.resumed_from:
            self.saved.supersede(lease.resumed_from)
        self.saved.trim(most - 1)
        if most or self._disk:
            state = sequence.state[: self._backend.state_bytes].copy()
            self.saved.keep(self._place(lease, tokens, sequence.settled), state, begins_reply)
            self._trim()

    def close(self, lease: Lease, computed: list[int]) -> None:
        self.publish(lease, computed, len(computed))
        rest = self._next_tokens(lease, computed) if len(computed) >= lease.prompt_end else ()
        if rest:
            self._share(lease, rest)
        filled = len(computed) // PAGE_TOKENS + bool(rest)
        self.windows.keep(lease, [at for at in sorted(lease.sequence.window_pages) if at < filled])
        if self._disk:
            chain, kept = list(self._chain(lease)), self.windows.pages
            self._disk.note_use(
                [Entry(parent, tokens, node.page) for parent, tokens, node in chain],
                [Entry(p, tokens, kept[n], True) for p, tokens, n in reversed(chain) if n in kept],
            )
        self.let_go(lease)
        self._trim()

    def let_go(self, lease: Lease) -> None:
        self.in_use -= len(lease.pages) - len(lease.nodes)
        for node in reversed(lease.nodes):
            node.users -= 1
            if node.users == 0:
                self.idle[node] = None
                self.in_use -= 1
        self.states_in_use -= lease.sequence.state is not None
        self.window_pages_in_use -= lease.window_pages
        lease.sequence, lease.nodes, lease.window_pages = Sequence(), [], 0

    def _root(self, lease: Lease) -> Node:
        lease.root = lease.root or self._roots.setdefault(
            lease.salt, Node(root_key(lease.salt), (), None)
        )
        return lease.root

    def _chain(self, lease: Lease) -> Iterator[tuple[bytes, tuple[int, ...], Node]]:
        """Each page, with its parent's key and its tokens. The prompt's last page comes twice."""
        last, count = divmod(lease.prompt_end, PAGE_TOKENS)
        for at, node in enumerate(lease.nodes):
            assert node.parent
            yield node.parent.key, node.tokens, node
            if at == last and 0 < count < len(node.tokens):
                yield node.parent.key, node.tokens[:count], node

    def _full_pages(self, lease: Lease, tokens: list[int]) -> list[Node]:
        nodes = [self._root(lease)]
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            if (node := nodes[-1].children.get(tuple(tokens[end - PAGE_TOKENS : end]))) is None:
                break
            nodes.append(node)
        return nodes[1:]

    def _start(self, lease: Lease, nodes: list[Node], length: int) -> bool:
        """False, with nothing taken, if the rest of `length` tokens would not fit after them."""
        for node in nodes:
            self._hold(lease, node)
        if not self._has_room(lease, length):
            self.let_go(lease)
            return False
        add_state(self._backend, lease.sequence)
        self.states_in_use += lease.sequence.state is not None
        return True

    def _find_pages(self, lease: Lease, tokens: list[int], reusable: int) -> int:
        while (start := len(lease.nodes) * PAGE_TOKENS) < reusable:
            wanted = self._next_tokens(lease, tokens)
            if (found := min(self._copy_best(lease, wanted), reusable - start)) < PAGE_TOKENS:
                return start + found
            self._share(lease, wanted)
        return reusable

    def _find_state(self, lease: Lease, tokens: list[int]) -> int:
        """Restores the last state that was saved within these tokens, and returns its position."""
        lease.shared = len(tokens)
        for position in range(len(tokens), 0, -1):
            if self.saved.began_a_reply(place := self._place(lease, tokens, position)):
                lease.shared = 0
            if (state := self.saved.find(place)) is not None:
                # A state from the disk does not tell its kind, but a prefix ends with a page.
                self.saved.keep(place, state, begins_reply=bool(place.tokens))
                lease.sequence.restore(state, position)
                lease.resumed_from = place
                return position
        return 0

    def _place(self, lease: Lease, tokens: list[int], position: int) -> Place:
        full = position // PAGE_TOKENS
        page = lease.nodes[full - 1] if full else self._root(lease)
        return Place(page.key, tuple(tokens[full * PAGE_TOKENS : position]))

    def _copy_best(self, lease: Lease, wanted: tuple[int, ...]) -> int:
        """Adds a page with as many of these tokens as any has, and returns their number."""
        parent = self._last(lease)
        found, best = next(parent.matches(wanted), (0, None))
        content = self._backend.read_page(best.page) if best else None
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
            node = Node(page_key(parent.key, tokens), tokens, lease.pages[at], parent)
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
        kept = self._backend.budget.kept_tokens // PAGE_TOKENS if lease.cache_prompt else 0
        self._most_in_use = max(self._most_in_use, self.in_use + 1)
        is_full = self.in_use + len(self.idle) >= max(kept, self._most_in_use)
        if self.idle and (is_full or self._unused() <= 0):
            lease.pages.append(self._evict())
        else:
            lease.pages.append(self._backend.new_page())
        self.in_use += 1

    def _evict(self) -> Any:
        oldest, _ = self.idle.popitem(last=False)
        if self._disk:
            self._disk.before_overwriting(oldest.page)
        self.windows.pages.pop(oldest, None)
        oldest.detach()
        return oldest.page

    def _trim(self) -> None:
        """Drops what is kept, until states, windows and pages fit together."""
        self.saved.trim(self._most_saved())
        windows, cost = self.windows, self._window_cost
        windows.trim(min(self._backend.budget.kept_window_pages, self._available() // max(cost, 1)))
        while self._unused() < 0 and (self.idle or windows.pages):
            spare = len(windows.pages) - self._window.most_pages  # one window outlasts the pages
            if spare * cost > len(self.idle) or not self.idle:
                windows.trim(len(windows.pages) - 1)
            else:
                self._evict()

    def _most_saved(self) -> int:
        return min(self._backend.budget.kept_states, self._available() // max(self._state_pages, 1))

    def _has_room(self, lease: Lease, length: int) -> bool:
        """Sequences wait for each other before they take the last room for a saved state."""
        new_states = int(lease.sequence.state is None)
        has_company = self.states_in_use + new_states > 1
        states = new_states + (has_company and self._backend.budget.kept_states > 0)
        pages = math.ceil(length / PAGE_TOKENS) - len(lease.pages)
        pages += self._window_pages_lacking(lease, length) * self._window_cost
        return pages + states * self._state_pages <= self._available()

    def _window_pages_lacking(self, lease: Lease, length: int) -> int:
        """A step allocates them. Those that sequences share are counted for each."""
        return max(0, self._window.pages_held(length) - lease.window_pages)

    def _available(self) -> int:
        """The pages that no running sequence holds, in itself, as a state or as a window."""
        others = (
            self.states_in_use * self._state_pages + self.window_pages_in_use * self._window_cost
        )
        return self.capacity - self.in_use - others

    def _unused(self) -> int:
        others = len(self.saved) * self._state_pages + len(self.windows.pages) * self._window_cost
        return self._available() - len(self.idle) - others

    def _last(self, lease: Lease) -> Node:
        return lease.nodes[-1] if lease.nodes else self._root(lease)

    def _next_tokens(self, lease: Lease, tokens: list[int]) -> tuple[int, ...]:
        start = len(lease.nodes) * PAGE_TOKENS
        return tuple(tokens[start : start + PAGE_TOKENS])
