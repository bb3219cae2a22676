"""What the grammars of arguments that are not JSON share."""

from abc import ABC, abstractmethod
from typing import Any

from rlx_run.text.grammar.schema import as_data, prepared
from rlx_run.text.grammar.schema_branches import branches
from rlx_run.text.grammar.schema_rewrites import Node


class ArgumentRules(ABC):
    def __init__(self, name: str, schema: Any, loose: bool) -> None:
        """Makes the rule of this name, and those that it needs."""
        prepared(schema, loose)  # which raises for its mistakes
        self._name, self._root, self._loose = name, as_data(schema), loose
        self.rules: list[str] = []
        forms = [self._arguments(node) for node in branches(self._root, self._root)]
        self.rules.append(f"{name}: {any_of(forms)}")

    @abstractmethod
    def _arguments(self, node: Node) -> str: ...

    def _add(self, prefix: str, body: str) -> str:
        self.rules.append(f"{(name := f'{prefix}_{len(self.rules)}')}: {body}")
        return name


def any_of(alternatives: list[str]) -> str:
    if not alternatives:
        raise ValueError("no value meets the schema of a tool")
    return f"({' | '.join(alternatives)})"
