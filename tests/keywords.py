"""Writes rlx_run/options/keywords.py from the options' declarations: python tests/keywords.py"""

from support import ROOT

from rlx_run.options.generation import GenerationOptions
from rlx_run.options.loading import ModelOptions

TARGET = ROOT / "rlx_run/options/keywords.py"
HEADER = '''"""The types of the library's keyword arguments, for editors and type checkers.

`python tests/keywords.py` writes this file from the declarations. Do not edit it.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypedDict

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Parsed = TypeVar("Parsed", default=Any)  # the schema's class, if it is one
else:  # a default needs Python 3.13
    from typing import TypeVar

    Parsed = TypeVar("Parsed")


class ModelConfig(Protocol):
    """A `LlamaBaseConfig`, which is defined in a higher layer."""

    @property
    def arch(self) -> str: ...
'''


def typed_dict(heading, options, omitted=()):
    lines = (
        f"    {name}: {declaration.type.annotation} | None\n"
        for name, declaration in options.declarations().items()
        if name not in omitted
    )
    return f"\n\nclass {heading}:\n{''.join(lines)}"


def source():
    model = typed_dict("ModelKeywords(TypedDict, total=False)", ModelOptions, ["weights"])
    heading = "GenerationKeywords(TypedDict, Generic[Parsed], total=False)"
    return HEADER + model + typed_dict(heading, GenerationOptions)


if __name__ == "__main__":
    TARGET.write_text(source())
