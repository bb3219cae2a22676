"""The types of the library's keyword arguments, for editors and type checkers.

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


class ModelKeywords(TypedDict, total=False):
    tokenizer: str | PathLike[str] | None
    config: str | PathLike[str] | ModelConfig | None
    format: str | None
    quantize: str | None
    speculate: bool | None
    packed: bool | None
    max_seq: int | None
    lora: str | PathLike[str] | Sequence[str | PathLike[str] | tuple[Any, float]] | None
    mmproj: str | PathLike[str] | None
    device: str | Sequence[str] | None
    threads: int | None
    prefill_chunk: int | None
    max_memory_gb: float | None
    kv_cache_size: int | str | None
    kv_type: str | None
    cache_dir: str | PathLike[str] | None
    cache_size: int | str | None
    draft_weights: str | PathLike[str] | None


class GenerationKeywords(TypedDict, Generic[Parsed], total=False):
    chat_template: str | PathLike[str] | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    date: str | date | None
    think: bool | None
    reasoning_effort: str | None
    think_budget: int | None
    image_tokens: int | None
    describe_tools: bool | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | str | None
    stop: str | Sequence[str] | None
    speculate: bool | None
    special: bool | None
    continue_final_message: bool | None
    suffix: str | None
    truncate: str | None
    ignore_eos: bool | None
    cache_salt: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    logprob_tokens: bool | None
    schema: type[Parsed] | Mapping[str, Any] | str | PathLike[str] | None
    regex: str | None
    choice: str | Sequence[str] | None
    choice_offset: Mapping[str, float] | str | None
    grammar: str | PathLike[str] | None
    tools: Sequence[Mapping[str, Any]] | Mapping[str, Any] | str | PathLike[str] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
