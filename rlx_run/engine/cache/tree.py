"""The tree of pages, in which each holds the tokens that follow those of its parent."""

import operator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

from rlx_run.backends.cache.group import Prefix
from rlx_run.backends.span import Sequence

SIBLINGS_COMPARED = 4  # A job's rows start alike, so the latest few stand for all of them.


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
    job: object = None  # whose row made it

    def best_child(self, tokens: tuple[int, ...], job: object) -> tuple[int, "Node | None"]:
        """The child that may give the most of the first of these tokens, and their number."""
        latest = islice(reversed(self.children.values()), SIBLINGS_COMPARED if job else 0)
        rows = [(_common_length(node.tokens, tokens), node) for node in latest if node.job is job]
        found, best = max(rows, key=lambda row: row[0], default=(0, None))
        for count in range(len(tokens), found, -1):
            if node := self.children.get(tokens[:count]) or self.endings.get(tokens[:count]):
                return count, node
        return found, best if found else None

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
    job: object = None  # the same for all the rows of a batch
    root: Node | None = None
    sequence: Sequence = field(default_factory=Sequence)
    nodes: list[Node] = field(default_factory=list)
    expected: int | None = None  # tokens that the cache held when the sequence began to wait

    @property
    def pages(self) -> list[Any]:
        return self.sequence.pages

    def prefix(self, tokens: list[int], length: int) -> Prefix:
        return Prefix(tokens, length, self.prompt_end, lambda count: self.node_after(count).key)

    def node_after(self, count: int) -> Node:
        """The last of so many of its first pages, or the root."""
        assert self.root
        return self.nodes[count - 1] if count else self.root

    def renewed(self) -> "Lease":
        """One on the same terms, with no memory."""
        return Lease(self.cache_prompt, self.salt, self.prompt_end, self.job)


def _common_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))
