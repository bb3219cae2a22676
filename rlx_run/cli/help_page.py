"""The layout of `--help`: a summary, examples, and then rows in sections."""

from collections.abc import Mapping
from typing import Any

from rlx_run.errors import flag_name
from rlx_run.options.base import Declaration
from rlx_run.options.types import FLAG

Sections = dict[str, list[tuple[str, str]]]
SECTION_ORDER = (
    "Options", "Model", "Prompt", "Reply", "Sampling", "Structured output and tools", "Output",
    "Speed and memory", "General",
)  # fmt: skip


def write(formatter: Any, summary: str, examples: str, sections: Sections) -> None:
    formatter.write_paragraph()
    formatter.write_text(summary)
    with formatter.section("Examples"):
        for line in examples.splitlines():
            formatter.write(f"  {line}".rstrip() + "\n")
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(rows)


def flag_sections(
    declarations: Mapping[str, Declaration], defaults: Mapping[str, object]
) -> Sections:
    sections: Sections = {title: [] for title in SECTION_ORDER}
    for name, declaration in declarations.items():
        shown = defaults.get(name, _default(name, declaration))
        text = declaration.help + ("" if shown in (None, "") else f" [default: {shown}]")
        sections[declaration.section].append((_spellings(name, declaration), text))
    return {title: rows for title, rows in sections.items() if rows}


def _default(name: str, declaration: Declaration) -> object:
    default = declaration.default
    if declaration.type is FLAG:
        return "on" if default else None
    return ",".join(default) if isinstance(default, tuple) else default


def _spellings(name: str, declaration: Declaration) -> str:
    flag = flag_name(name)
    if declaration.type is FLAG and declaration.default is not False:
        flag += f", {flag_name(f'no_{name}')}"
    short = [other for other in declaration.other_flags if not other.startswith("--")]
    long = [other for other in declaration.other_flags if other not in short]
    return f"{', '.join([*short, flag, *long])} {declaration.type.metavar or ''}".rstrip()
