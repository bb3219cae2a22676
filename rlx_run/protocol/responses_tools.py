"""The tools of the Responses API, each of which a model sees as a function."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from rlx_run.errors import log
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.content import function_tool, leave_out, tool_options, unsupported

SEARCH = "tool_search"
# Deferred tools are shown from the start, since the search for them may be a hosted tool.
HINTS = ("output_schema", "defer_loading", "allowed_callers")
TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """A tool as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolbox:
    def __init__(self) -> None:
        self._functions: dict[str, Json] = {}  # by the names that the model sees
        self._origins: dict[str, Origin] = {}
        self._names: dict[tuple[str | None, str], str] = {}
        self._hosted: list[Json] = []

    def add(self, tools: Any, namespace: Json | None = None) -> None:
        if not isinstance(tools, list):
            raise unsupported("a list of tools", tools)
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(), "tools": members} if not namespace:
                    self.add(members, tool)
                case {"type": "function", "name": str(name)}:
                    self._add("function", name, tool, namespace)
                case {"type": "custom", "name": str(name)}:
                    self._add("custom", name, _as_function(tool), namespace)
                case {"type": "tool_search", "execution": "client"}:
                    self._add("tool_search", SEARCH, tool | {"execution": None}, namespace)
                case {"type": str(kind)} if kind not in ("namespace", "function", "custom"):
                    self._hosted.append(tool)
                case _:
                    raise unsupported("a tool", tool)

    def name_for(self, name: Any, namespace: Any = None) -> str:
        """What the model calls a tool."""
        return self._names.get((str(namespace) if namespace else None, str(name)), str(name))

    def origin_of(self, name: str) -> Origin:
        return self._origins[name]

    def options(self, choice: str | Json) -> Json:
        for tool in self._hosted:
            leave_out(tool, required=choice == "required" and not self._functions)
        return tool_options(list(self._functions.values()), self._choice(choice))

    def _choice(self, choice: Any) -> Any:
        match choice:
            case {"type": "function" | "custom", "name": name}:
                named = {"name": self.name_for(name, choice.get("namespace"))}
                return {"type": "function", "function": named}
            case {"type": "allowed_tools", "tools": [*listed]}:
                own = (one for one in listed if isinstance(one, dict) and "name" in one)
                return choice | {"tools": [self._choice({"type": "function"} | one) for one in own]}
            case str():
                return choice
        raise unsupported("a tool_choice", choice)

    def _add(self, kind: Any, name: str, tool: Json, namespace: Json | None) -> None:
        """A tool keeps its own name, which the client's prompt may use, unless that is taken."""
        origin = Origin(kind, name, namespace and namespace["name"])  # type: ignore[arg-type]
        if (shown := self._names.get((origin.namespace, name))) is None:
            shown = name
            while shown in self._origins:
                shown = f"{origin.namespace or 'top'}__{shown}"
        if namespace and (about := namespace.get("description")):
            tool = tool | {"description": f"({about}) {tool.get('description') or ''}".strip()}
        self._names[origin.namespace, name], self._origins[shown] = shown, origin
        self._functions[shown] = function_tool(tool | {"name": shown}, "parameters", HINTS)


def _as_function(custom: Json) -> Json:
    """A custom tool takes free text, which becomes the one argument of a function."""
    tool = {key: value for key, value in custom.items() if key != "format"}
    match custom.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            log.warning("the grammar of the tool %.60s is described, not enforced", tool["name"])
            rule = f"The input must follow this {syntax} grammar:\n{definition}"
            tool["description"] = f"{tool.get('description') or ''}\n{rule}".strip()
        case None | {"type": "text"}:
            pass
        case other:
            raise unsupported("a tool's format", other)
    return tool | {"parameters": TEXT_INPUT}


def tools_in(items: Iterable[Json]) -> list[Json]:
    """Those that the conversation itself offers."""
    kinds = ("additional_tools", "tool_search_output")
    lists = (item.get("tools") for item in items if item.get("type") in kinds)
    return [tool for tools in lists if isinstance(tools, list) for tool in tools]
