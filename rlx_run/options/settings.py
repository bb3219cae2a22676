"""The user's settings file, with its aliases, and the order in which values override each other."""

import io
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.files import accessing, decode_text, expanded, line_end, read_text, replacing, to_json
from rlx_run.options import commands, generation, loading
from rlx_run.options.base import Declaration, Options, checked, did_you_mean
from rlx_run.options.types import FLAG, LORAS

MAX_CHARACTERS = 1 << 20
ALIAS_NAME = re.compile(r"\w[\w.:-]{0,99}")


class Value(NamedTuple):
    value: Any
    source: str  # in words, such as "RLX_THREADS"
    origin: Literal["flag", "argument", "environment", "setting"] = "flag"
    more: tuple[Any, ...] = ()  # that followed it, for a flag that takes more


Layer = dict[str, Value]


def default_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or (os.name == "nt" and os.environ.get("APPDATA"))
    return expanded(folder or "~/.config") / "rlx-run" / "config.toml"


class Settings:
    """Without a path it is empty, as it is for --no-settings."""

    def __init__(self, path: Path | None = None, text: str = "") -> None:
        self.path, self._text = path, text
        self.sections: dict[str, Layer] = {}
        self.aliases: dict[str, Layer] = {}
        self._folded_aliases: dict[str, Layer] = {}
        top = {}
        for key, value in (self._parse() if text else {}).items():
            if (name := _snake_case(key)) == "models" and isinstance(value, dict):
                self._add_aliases(value)
            elif isinstance(value, dict) and not _takes_table(name):
                self.sections[name] = self.sections.get(name, {}) | self._layer(value, f"[{key}]")
            else:
                top[key] = value
        self.top = self._layer(top, "the top level")

    @classmethod
    def read(
        cls, name: str | os.PathLike[str] | None = None, may_be_new: bool = False
    ) -> "Settings":
        """The named file, or that of RLX_SETTINGS, or else the user's own if there is one."""
        name = name or os.environ.get("RLX_SETTINGS")
        path = expanded(name) if name else default_path()
        is_absent = (may_be_new or not name) and not os.path.exists(path)  # noqa: PTH110 - never raises
        return cls(path, "" if is_absent else read_text(path))

    def check_sections(self, options_by_command: Mapping[str, Collection[str]]) -> None:
        for command, layer in self.sections.items():
            if command not in options_by_command:
                hint = did_you_mean(command, [*options_by_command, "models"])
                raise UsageError(f"[{command}] in {self.path} is not a command{hint}")
            if others := [name for name in layer if name not in options_by_command[command]]:
                raise UsageError(
                    f"[{command}] of {self.path} sets {others[0]}, which that command does not take"
                )

    def alias(self, name: object) -> Layer:
        """Its values, over those of any alias that it names in turn. Empty if it is no alias."""
        layers: list[Layer] = []
        while (layer := self._folded_aliases.get(str(name).casefold())) and layer not in layers:
            layers.append(layer)
            name = layer["weights"].value
        return _merged(layers) | {"weights": layers[-1]["weights"]} if layers else {}

    def model(self, given: Iterable[Layer], command: str) -> object:
        """Its name as it was written, which may be an alias. None if there is none."""
        named = _merged([*given, self.sections.get(command, {}), self.top]).get("weights")
        return named and named.value

    def resolve(self, given: Sequence[Layer], command: str, names: Collection[str]) -> Layer:
        """The values of these options: from `given`, the alias, the command, or the top level."""
        alias = self.alias(self.model(given, command) or "")
        layers = (*given, alias, self.sections.get(command, {}), self.top)
        values = _merged({k: v for k, v in layer.items() if k in names} for layer in layers)
        for name in values.keys() & {"weights", "draft_weights"}:
            values[name] = self.alias(values[name].value).get("weights", values[name])
        return values

    def warn_of_unused(self, alias: object, names: Collection[str], user: str) -> None:
        for name, given in self.alias(alias).items():
            if name not in names:
                log.warning("`%s` does not take %s, which is set in %s", user, name, given.source)

    def check_new_alias(self, name: str, weights: str) -> None:
        if self.path is None:
            raise UsageError(Message("{alias} cannot be used with {no_settings}"))
        if not ALIAS_NAME.fullmatch(name):
            raise UsageError(f"an alias is one word, such as smol or qwen-4b, not {name!r:.80}")
        wanted = self.alias(weights).get("weights", Value(weights, "")).value
        if (taken := self.alias(name)) and taken["weights"].value != wanted:
            raise RlxError(
                f"{name} is an alias of {taken['weights'].value} already; "
                f"choose another name, or edit {self.path}"
            )

    def add_alias(self, name: str, weights: str) -> None:
        """Appends it to the file as that is now, whose every byte stays."""
        from filelock import FileLock

        self.check_new_alias(name, weights)
        assert self.path
        file = Path(os.path.realpath(self.path))
        with accessing(self.path, "write"):
            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_name(f".{file.name}.lock")):
                old = file.read_bytes() if file.exists() else b""
                now = Settings(self.path, decode_text(io.BytesIO(old), self.path))
                now.check_new_alias(name, weights)
                if now.alias(name):
                    return
                key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else to_json(name)
                table = f"[models.{key}]\nweights = {to_json(weights)}\n"
                Settings(self.path, f"{now._text}\n{table}")  # an inline table cannot be extended
                if old:
                    table = ("\n" if old.endswith((b"\n", b"\r")) else "\n\n") + table
                with replacing(file, 0o600) as draft:  # it may come to hold a key
                    draft.write_bytes(old + table.replace("\n", line_end(file)).encode())

    def _parse(self) -> dict[str, Any]:
        import tomllib

        if len(self._text) > MAX_CHARACTERS:
            raise UsageError(f"{self.path} is larger than the limit of 1 MiB for settings")
        try:
            return tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{self.path} is not valid TOML: {error}; a line is name = value, "
                "with text and paths in 'single quotes'"
            ) from None

    def _add_aliases(self, tables: dict[str, Any]) -> None:
        for name, table in tables.items():
            keys = table if isinstance(table, dict) else {"weights": table}
            layer = self._layer(keys, place := f"[models.{name}]")
            if "weights" not in layer:
                raise UsageError(f"{place} of {self.path} needs weights = 'FILE or owner/name'")
            self.aliases[name] = layer
            if self._folded_aliases.setdefault(name.casefold(), layer) is not layer:
                raise UsageError(f"{self.path} has the alias {name} twice")

    def _layer(self, table: dict[str, Any], place: str) -> Layer:
        layer, source = Layer(), f"{place} of {self.path}"
        for key, value in table.items():
            if (known := _keys().get(_snake_case(key))) is None:
                hint = did_you_mean(_snake_case(key), _keys())
                if isinstance(value, dict) and not hint:
                    hint = '; a name with a dot needs quotes, as in [models."qwen3.5"]'
                raise UsageError(f"{key} in {source} is not a setting{hint}")
            name, is_negated = known
            if _declared()[name].is_flag_only:
                raise UsageError(f"{source} sets {name}, which works only as a flag")
            if name in layer:
                raise UsageError(f"{source} sets {name} twice")
            if is_negated and isinstance(value := FLAG.parse(value), bool):
                value = not value
            layer[name] = Value(self._located(name, value), source, "setting")
        return layer

    def _located(self, name: str, value: Any) -> Any:
        if name == "lora":
            with suppress(TypeError, ValueError):  # which is reported when the option is used
                return [
                    (self._located("weights", one), strength)
                    for one, strength in LORAS.clean(value)
                ]
        if name == "tools" and isinstance(value, list):
            return [self._located(name, one) for one in value]
        option = _declared()[name]
        if (
            self.path
            and isinstance(value, str)
            and value
            and (option.names_file or option.may_name_file)
        ):
            beside = self.path.parent / expanded(value)
            with suppress(OSError, ValueError):
                if option.names_file or beside.exists():
                    return str(beside)
        return value


def cleaned(name: str, given: Value, declaration: Declaration) -> Any:
    """A value as a keyword argument. If it is a setting, an error says where it stands."""
    value = declaration.type.parse(given.value)
    if given.origin == "setting":
        return checked(declaration, value, f"{name} in {given.source}")
    return value


def _merged(layers: Iterable[Layer]) -> Layer:
    """The first layer that has an option decides it."""
    merged = Layer()
    for layer in layers:
        in_use = (name for name, given in merged.items() if given.value is not False)
        decided = {*merged, *(rival for name in in_use for rival in _overridden_by(name))}
        merged |= {name: value for name, value in layer.items() if name not in decided}
    return merged


def _snake_case(key: str) -> str:
    return key.strip("- ").lower().replace("-", "_")


@cache
def _declared() -> dict[str, Declaration]:
    """The options of every command. Those that share a name agree in all that matters here."""
    groups = (one for module in (loading, generation, commands) for one in vars(module).values())
    return {
        name: declaration
        for group in groups
        if isinstance(group, type) and issubclass(group, Options) and group is not Options
        for name, declaration in group.declarations().items()
    }


@cache
def _keys() -> dict[str, tuple[str, bool]]:
    """For each long flag of any command: its option, and whether it is the `no_` form."""
    keys: dict[str, tuple[str, bool]] = {}
    for name, declaration in _declared().items():
        others = (flag for flag in declaration.other_flags if flag.startswith("--"))
        keys |= dict.fromkeys((name, *map(_snake_case, others)), (name, False))
        keys |= {f"no_{name}": (name, True)} if declaration.type is FLAG else {}
    return keys


@cache
def _overridden_by(name: str) -> list[str]:
    declared = _declared()
    rivals = declared[name].overrides if name in declared else ()
    return [other for other, one in declared.items() if other in rivals or one.kind in rivals]


def _takes_table(name: str) -> bool:
    return name in _declared() and _declared()[name].type.takes_table
