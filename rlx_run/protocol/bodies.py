"""The base of every request body. A field is honoured, known to change nothing, or refused."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from rlx_run.options.generation import GenerationOptions

Json = dict[str, Any]
MAX_FIELDS = 200
ModelName = Annotated[
    str, Field(description="One of /v1/models. Another name with no slash gets the default model.")
]
PLAIN_OPTIONS = [name for name, one in GenerationOptions.declarations().items() if one.in_requests]
T = TypeVar("T")
# Otherwise pydantic describes each of a million wrong items, for each branch of a union.
Items = Annotated[list[T], Field(fail_fast=True)]
# A text or its token ids, or several of either.
Texts = Annotated[str | Items[int] | Items[str] | Items[Items[int]], Field(union_mode="smart")]


def as_several(texts: Any) -> list[Any]:
    is_one = isinstance(texts, str) or (texts and isinstance(texts[0], int))
    return [texts] if is_one else list(texts)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"it has {len(given):,} fields")
        return {name: value for name, value in given.items() if value is not None}


_declared: dict[str, Any] = {
    name: (declaration.type.cli_type | None, Field(None, description=declaration.help))
    for name, declaration in GenerationOptions.declarations().items()
    if name in PLAIN_OPTIONS
}
PlainOptions: Any = create_model("PlainOptions", __base__=Strict, **_declared)
