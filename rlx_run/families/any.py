"""Any supported architecture, on the shared runner itself."""

from typing import Any, Unpack

from rlx_run.families.builder import PathLike, RunnerBuilder
from rlx_run.options.keywords import ModelKeywords
from rlx_run.options.loading import ModelOptions
from rlx_run.options.settings import Settings, Value, cleaned
from rlx_run.runner.base import LlamaBaseRunner


class LlamaBaseRunnerBuilder(RunnerBuilder[LlamaBaseRunner]):
    runner_type = LlamaBaseRunner


def load(
    weights: PathLike, *, settings: bool | PathLike = False, **options: Unpack[ModelKeywords]
) -> LlamaBaseRunner:
    """Loads a model of any family. The options are the model flags, in snake case.

    With `settings`, a file or True for the user's own, `weights` may be an alias, and the file's
    model options apply where none is given here.
    """
    given: dict[str, Any] = {"weights": weights, **options}
    if settings:
        given |= _from_settings(Settings.read(None if settings is True else settings), given)
    return LlamaBaseRunnerBuilder(**given).build()


def _from_settings(settings: Settings, given: dict[str, Any]) -> dict[str, Any]:
    declarations = ModelOptions.declarations()
    settings.warn_of_unused(given["weights"], declarations, "load")
    keywords = {name: Value(value, name) for name, value in given.items() if value is not None}
    values = settings.resolve([keywords], "", declarations)
    return {name: cleaned(name, value, declarations[name]) for name, value in values.items()}
