"""The options of a server's other models, from its flags and from the user's settings."""

from contextlib import suppress
from typing import Any, NamedTuple

from rlx_run.errors import RlxError
from rlx_run.options.base import Options
from rlx_run.options.commands import RequestDefaults
from rlx_run.options.generation import TemplateOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.options.settings import Layer, Settings, Value, cleaned

GROUPS = (ModelOptions, TemplateOptions, RequestDefaults)
SHARED = [n for group in GROUPS for n, one in group.declarations().items() if not one.is_per_model]


class Setup(NamedTuple):
    options: ModelOptions
    defaults: dict[str, Any]  # of its requests
    unused: tuple[str, ...] = ()  # what its alias sets, and a server does not take


class ModelFlags:
    def __init__(self, values: Layer, settings: Settings) -> None:
        """`values` are those of the command, wherever they were set."""
        self._flags = {name: one for name, one in values.items() if one.origin != "setting"}
        self._settings = settings

    def settings(self) -> Settings:
        """As they are now, so that a new alias needs no restart."""
        if self._settings.path:
            with suppress(RlxError):  # someone is editing them
                self._settings = Settings.read(self._settings.path, may_be_new=True)
        return self._settings

    def alias_named(self, name: str) -> str | None:
        """In its own spelling."""
        return next(
            (one for one in self.settings().aliases if one.casefold() == name.casefold()), None
        )

    def for_model(self, name: str, takes_flags: bool) -> Setup:
        """The options of its alias always apply."""
        settings, named = self._settings, {"weights": Value(name, "the request")}
        values = named | settings.alias(name)
        if takes_flags:
            values |= settings.resolve([named, self._flags], "serve", SHARED)
        if draft := values.get("draft_weights"):
            values["draft_weights"] = settings.alias(draft.value).get("weights", draft)
        taken = {name for group in GROUPS for name in group.declarations()}
        return split(values)._replace(unused=tuple(settings.alias(name).keys() - taken))

    def max_memory_gb(self) -> float | None:
        """Of the whole server. That of an alias limits only its own model."""
        values = self._settings.resolve(
            [{"weights": Value("", "")}, self._flags], "serve", ["max_memory_gb"]
        )
        return split(values).options.max_memory_gb


def split(values: Layer) -> Setup:
    def keywords(group: type[Options]) -> dict[str, Any]:
        declared = group.declarations()
        return {
            key: cleaned(key, one, declared[key]) for key, one in values.items() if key in declared
        }

    model, template, defaults = (group(**keywords(group)) for group in GROUPS)
    assert isinstance(model, ModelOptions)
    return Setup(model, vars(template) | defaults.picked(values))
