"""Each option, declared once. The CLI's flags and the library's arguments derive from these."""

import datetime
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from rlx_run.errors import UsageError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
DEFAULT_DATE = "2024-07-26"


@dataclass(frozen=True)
class Kind:
    """The values that an option takes. `clean` normalizes one, or raises ValueError."""

    typed_as: Any  # on the command line
    metavar: str | None
    expected: str
    clean: Callable[[Any], Any]


def _checked(value: Any, acceptable: bool) -> Any:
    if not acceptable:
        raise ValueError
    return value


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def whole(low: int, high: float = math.inf) -> Kind:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"

    def clean(value: Any) -> int:
        return int(_checked(value, _is_number(value, numbers.Integral) and low <= value <= high))

    return Kind(int, "N", f"a whole number {span}", clean)


def real(low: float, high: float, *, above: bool = False) -> Kind:
    span = f"above {low} and at most {high}" if above else f"from {low} to {high}"

    def clean(value: Any) -> float:
        inside = _is_number(value, numbers.Real) and low <= value <= high
        return float(_checked(value, inside and not (above and value == low)))

    return Kind(float, "X", f"a number {span}", clean)


def choice(*names: str) -> Kind:
    by_folded = {name.casefold(): name for name in names}

    def clean(value: Any) -> str:
        return by_folded[_checked(str(value).casefold(), str(value).casefold() in by_folded)]

    return Kind(str, "|".join(names), f"one of {', '.join(names)}", clean)


def path(metavar: str = "FILE") -> Kind:
    return Kind(str, metavar, "a name", lambda value: _checked(os.fspath(value), value != ""))


def _devices(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else list(value)
    one = choice("cpu", "reference", "auto", "gpu")
    return tuple(one.clean(str(name).strip()) for name in _checked(names, bool(names)))


def _stop_strings(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    fit = all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)
    _checked(stops, fit and len(stops) <= MAX_STOP_STRINGS)
    return stops


def _date(value: Any) -> str:
    today = str(value).casefold() == "today"
    return str(datetime.date.today() if today else datetime.date.fromisoformat(str(value)))


FLAG = Kind(bool, None, "True or False", lambda value: _checked(value, isinstance(value, bool)))
TEXT = Kind(str, "TEXT", "text", lambda value: _checked(value, isinstance(value, str)))
DATE = Kind(str, "DATE", "a date such as 2025-01-31, or 'today'", _date)
DEVICES = Kind(str, "DEVICE", "cpu, reference, auto, or several with commas between", _devices)
STOPS = Kind(
    list[str],
    "TEXT",
    f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
    _stop_strings,
)
# The library also takes a LlamaBaseConfig here, which the builder checks.
CONFIG = Kind(str, "FILE", "a name", lambda value: _checked(value, value != ""))


def option(default: Any, kind: Kind, summary: str, short: str | None = None) -> Any:
    return field(default=default, metadata={"kind": kind, "help": summary, "short": short})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


class Options:
    """A frozen dataclass of `option` fields, checked when it is made."""

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            value, kind = getattr(self, declared.name), declared.metadata["kind"]
            try:
                cleaned = declared.default if value is None else kind.clean(value)
            except (ValueError, TypeError):
                flag = flag_name(declared.name)
                raise UsageError(f"{flag} must be {kind.expected}, not {value!r:.80}") from None
            object.__setattr__(self, declared.name, cleaned)

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any]) -> Self:
        known = [declared.name for declared in fields(cls)]  # type: ignore[arg-type]
        if unknown := [name for name in values if name not in known]:
            raise UsageError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**values)

    def changed(self, *names: str) -> list[str]:
        """The flags, among those named, that are not at their defaults."""
        return [flag_name(n) for n in names if getattr(self, n) != getattr(type(self), n)]


@dataclass(frozen=True)
class WeightsOptions(Options):
    weights: str | None = option(
        None,
        path("MODEL"),
        "A file of weights, a folder, or a Hugging Face owner/name[@revision][:TYPE].",
        "-w",
    )

    def required_weights(self) -> str:
        if self.weights is None:
            raise UsageError("no weights were given; pass --weights a file, folder or owner/name")
        return self.weights


@dataclass(frozen=True)
class SourceOptions(WeightsOptions):
    """Where a model comes from."""

    tokenizer: str | None = option(
        None, path(), "Use this tokenizer.json, .model or .bin, GGUF or folder as the tokenizer."
    )
    config: Any = option(None, CONFIG, "Use this config.json in place of the model's own.")
    format: str | None = option(
        None,
        choice("gguf", "safetensors", "llama2c"),
        "Read the weights as this format, not as detected.",
    )


@dataclass(frozen=True)
class WeightTypeOptions(SourceOptions):
    quantize: str | None = option(
        None,
        choice("F16", "BF16", "Q8_0", "Q4_0", "Q1_0", "Q2_0"),
        "Turn the weight matrices into this type.",
    )


@dataclass(frozen=True)
class ModelOptions(WeightTypeOptions):
    """How a model is loaded and run."""

    packed: bool = option(True, FLAG, "Keep weights as stored, or expand them and compute in F32.")
    device: tuple[str, ...] = option(
        ("cpu",), DEVICES, "cpu, reference (numpy), auto, or a list of them to try in order."
    )
    threads: int | None = option(
        None, whole(1, 1024), "Threads to use; by default, the cores this process may use."
    )
    prefill_chunk: int = option(256, whole(1), "The most tokens in one step.")
    max_seq: int | None = option(
        None, whole(1, 2**31 - 1), "Limit on prompt plus reply, in tokens; by default, the model's."
    )
    max_memory_gb: float | None = option(
        None,
        real(0, 1e6, above=True),
        "Weights past this budget, or past the free memory, are read from their file as needed.",
    )


@dataclass(frozen=True)
class GenerationOptions(Options):
    """What one request asks for."""

    max_tokens: int = option(512, whole(0), "The most tokens to generate.", "-n")
    stop: tuple[str, ...] = option((), STOPS, "End the reply before this text. Repeatable.")
    ignore_eos: bool = option(False, FLAG, "Go on past end tokens, for timing.")
    special: bool = option(False, FLAG, "Keep control tokens in the output.")
    logprobs: int | None = option(
        None, whole(0, 1000), "Report each token's log-probability and the N likeliest."
    )
    speculate: bool = option(
        True, FLAG, "Check guesses from the context, several a step. The output is the same."
    )

    temperature: float = option(
        0.0, real(0, 1000), "Randomness; 0 takes the likeliest token.", "--temp"
    )
    top_k: int = option(0, whole(0), "Sample from the N likeliest tokens; 0 is all.")
    top_p: float = option(
        1.0, real(0, 1, above=True), "Sample from the fewest tokens with this total probability."
    )
    min_p: float = option(0.0, real(0, 1), "Drop tokens below this fraction of the likeliest.")
    repeat_penalty: float = option(
        1.0, real(0.01, 100), "Divide the logits of tokens in the prompt or reply by this."
    )
    presence_penalty: float = option(
        0.0, real(-100, 100), "Subtract this from the logits of tokens in the reply."
    )
    frequency_penalty: float = option(
        0.0, real(-100, 100), "Subtract this for each time that a token is in the reply."
    )
    seed: int | None = option(
        None, whole(0, 2**64 - 1), "Seed for sampling; by default, one is drawn and reported."
    )

    chat_template: str | None = option(
        None, path("FILE|NAME"), "A Jinja file, or llama2, llama3 or chatml, as the chat template."
    )
    date: str = option(DEFAULT_DATE, DATE, "The date that templates see, or 'today'.")
    think: bool | None = option(None, FLAG, "Ask the chat template for reasoning, or for none.")


@dataclass(frozen=True)
class BenchOptions(Options):
    """The work that `bench` times."""

    prompt_tokens: int = option(512, whole(1), "Tokens of prefill to time.")
    decode_tokens: int = option(128, whole(1), "Steps of decoding to time.", "-n")
    depth: int = option(0, whole(0), "Tokens already in the context when each is timed.")
    parallel: int = option(1, whole(1, 256), "Sequences that decode at once.")
    repeats: int = option(3, whole(1, 1000), "Runs to take the median of.")
    profile: bool = option(False, FLAG, "Also report the time in each kind of operation.")


@dataclass(frozen=True)
class PerplexityOptions(Options):
    """How `perplexity` scores a text."""

    window: int | None = option(
        None, whole(1), "Tokens scored before the context starts anew; by default, 512."
    )
    kl: bool = option(False, FLAG, "Also report the mean KL divergence from --no-packed.")
