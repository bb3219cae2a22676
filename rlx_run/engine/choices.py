"""Scores each label of a choice whole: the sum of the log-probabilities of its tokens.

The labels form a tree of tokens. Each node with children needs one row of logits. The root's comes
from the prompt, and the rest from branches, which continue the prompt side by side.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.rope_math import fixed_precision
from rlx_run.engine.sampling import Sampler, TokenLogprob, token_logprobs
from rlx_run.engine.task import Task
from rlx_run.native import core
from rlx_run.options.generation import GenerationOptions


@dataclass(eq=False, slots=True)
class Node:
    children: dict[int, "Node"] = field(default_factory=dict)
    label: str | None = None  # that ends here
    has_branch: bool = False
    raw: TokenLogprob = TokenLogprob(0, 0.0, [])  # of its token, after its parent's
    biased: float = 0.0  # the same, after biases and penalties


class Shares(NamedTuple):
    probabilities: dict[str, float]  # which add up to 1
    mass: float  # the probability that a free reply would have begun with any label


class LabelScorer:
    def __init__(
        self, labels: Mapping[str, list[int]], sampler: Sampler, options: GenerationOptions
    ) -> None:
        self._labels, self._sampler, self._top = labels, sampler, options.logprobs or 0
        self._offsets = options.choice_offset or {}
        self._root, self._paths = Node(), dict[str, list[Node]]()
        for label, ids in labels.items():
            node, path = self._root, self._paths.setdefault(label, [])
            for token_id in ids:
                path.append(node := node.children.setdefault(token_id, Node()))
            node.label = label
        self._rows_left = 1 + len({node for path in self._paths.values() for node in path[:-1]})

    def start(self, request: Task, logits: Floats, on_scored: Callable[[], None]) -> Iterator[Task]:
        """Takes the logits after the request's tokens, and returns the branches to run."""
        self._on_scored = on_scored
        self.read(self._root, logits)
        return self._branches(request)

    def read(self, node: Node, logits: Floats) -> None:
        raw = token_logprobs(logits, node.children, self._top)
        penalized = self._sampler.penalized(logits)
        biased = raw if penalized is logits else token_logprobs(penalized, node.children, 0)
        for child, entry, other in zip(node.children.values(), raw, biased, strict=True):
            child.raw, child.biased = entry, other.logprob
        self._rows_left -= 1
        if self._rows_left == 0:
            self._on_scored()

    def choose(self) -> tuple[list[TokenLogprob], Shares]:
        """The tokens of one label, and the shares of all under the model's own logits."""
        biased = self._shares(lambda node: node.biased).probabilities
        logits = [core.log(share) if share > 1e-300 else -math.inf for share in biased.values()]
        label = list(biased)[self._sampler.pick(np.array(logits, np.float32))]
        entries = [node.raw for node in self._paths[label]]
        return entries, self._shares(lambda node: node.raw.logprob)

    def _branches(self, request: Task) -> Iterator[Task]:
        for label in sorted(self._labels, key=lambda label: -len(self._labels[label])):
            if nodes := [node for node in self._paths[label][:-1] if not node.has_branch]:
                for node in nodes:
                    node.has_branch = True
                yield Branch(request, self._labels[label][:-1], nodes, self)

    def _shares(self, logprob: Callable[[Node], float]) -> Shares:
        """Where one label begins another, the shorter keeps what the longer leaves."""
        scores = {label: math.fsum(map(logprob, path)) for label, path in self._paths.items()}
        best = max(scores.values())
        whole = {label: _exp(score - best) for label, score in scores.items()}
        left = dict(whole)
        for label, path in self._paths.items():
            if shorter := next((node.label for node in reversed(path[:-1]) if node.label), None):
                left[shorter] = max(0.0, left[shorter] - whole[label])
        mass = min(1.0, math.fsum(left.values()) * _exp(best))
        for label, offset in self._offsets.items():
            left[label] *= _exp(offset)
        total = math.fsum(left.values())
        return Shares({label: weight / total for label, weight in left.items()}, mass)


def _exp(value: float) -> float:
    with fixed_precision():
        return float(Decimal(value).exp())


class Branch(Task):
    """A request's tokens and then a label's. Its last tokens are those of `nodes`."""

    parent: Task

    def __init__(
        self, parent: Task, ids: list[int], nodes: list[Node], scorer: LabelScorer
    ) -> None:
        super().__init__(parent.tokens + ids, parent.lease.renewed())
        self.parent, self._nodes, self._scorer = parent, deque(nodes), scorer
        self.layout = parent.layout

    @property
    def done(self) -> bool:
        return not self._nodes or self.parent.done

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - len(self._nodes)

    def record(self, ran: Sequence[int], logits: Floats) -> None:
        self.computed += len(ran)
        for row in logits:
            self._scorer.read(self._nodes.popleft(), row)

    def fail(self, error: Exception) -> None:
        self.parent.fail(error)
