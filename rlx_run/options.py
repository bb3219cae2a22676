"""Each option, declared once. The CLI's flags and the library's arguments derive from these."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from rlx_run import kinds
from rlx_run.errors import UsageError
from rlx_run.kinds import CONFIG, DATE, DEVICES, FLAG, SIZE, STOPS, Kind, choice, path, real, whole

DEFAULT_DATE = "2024-07-26"
CONSTRAINTS = ("schema", "regex", "choice", "grammar")


def option(default: Any, kind: Kind, summary: str, short: str | None = None) -> Any:
    return field(default=default, metadata={"kind": kind, "help": summary, "short": short})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def in_field_names(message: str, names: Mapping[str, str]) -> tuple[str, list[str]]:
    """For a reader who gave fields, and not flags. Also returns the fields that it names."""
    named = []

    def renamed(match: re.Match[str]) -> str:
        if match[0] in names:
            named.append(names[match[0]])
        return names.get(match[0], match[0])

    quoted = r"""(?<!\w)(['"]).*?(\1|$)"""  # which is the reader's own text
    return re.sub(f"{quoted}|--[a-z-]+", renamed, message), named


class Options:
    """A frozen dataclass of `option` fields, checked when it is made."""

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            value, kind = getattr(self, declared.name), declared.metadata["kind"]
            try:
                cleaned = declared.default if value is None else kind.clean(value)
            except (ValueError, TypeError, OverflowError):
                flag = flag_name(declared.name)
                raise UsageError(f"{flag} must be {kind.expected}, not {value!r:.80}") from None
            object.__setattr__(self, declared.name, cleaned)

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any]) -> Self:
        known = [declared.name for declared in fields(cls)]  # type: ignore[arg-type]
        if unknown := [name for name in values if name not in known]:
            raise UsageError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**values)

    def picked(self, names: Collection[str]) -> dict[str, Any]:
        """Those of its options that are named, as keywords."""
        return {name: value for name, value in vars(self).items() if name in names}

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
        ("cpu",), DEVICES, "cpu, gpu, auto, reference (numpy), or a list to try in order."
    )
    threads: int | None = option(
        None, whole(1, 1024), "Threads to use; by default, one for each fast physical core."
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
    kv_cache_size: int | None = option(
        None, SIZE, "The most memory for keys, values and states, in use or kept for later prompts."
    )
    cache_dir: str | None = option(
        None, path("FOLDER"), "Keep computed prompts here, for later runs to reuse."
    )
    cache_size: int | None = option(None, SIZE, "The most that --cache-dir holds; by default, 2GB.")
    kv_type: str = option(
        "f16", choice("f16", "q8"), "How keys and values are stored. q8 is faster in long contexts."
    )
    draft_weights: str | None = option(
        None, path("MODEL"), "A smaller model of the same family, whose guesses speed up replies."
    )


@dataclass(frozen=True)
class TemplateOptions(Options):
    """How a conversation becomes a prompt."""

    chat_template: str | None = option(
        None, path("FILE|NAME"), "A Jinja file, or llama2, llama3 or chatml, as the chat template."
    )
    date: str = option(DEFAULT_DATE, DATE, "The date that templates see, or 'today'.")
    think: bool | None = option(None, FLAG, "Ask the chat template for reasoning, or for none.")


@dataclass(frozen=True)
class ReplyOptions(TemplateOptions):
    """How tokens are chosen, and when a reply ends."""

    max_tokens: int = option(512, whole(0), "The most tokens to generate.", "-n")
    stop: tuple[str, ...] = option((), STOPS, "End the reply before this text. Repeatable.")
    special: bool = option(False, FLAG, "Keep control tokens in the output.")
    speculate: bool = option(
        True, FLAG, "Check draft tokens from the context, several a step. The output is the same."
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

    logit_bias: dict[int, float] | None = option(
        None, kinds.BIASES, "Add to the logits of these tokens; -100 all but bans one."
    )


@dataclass(frozen=True)
class GenerationOptions(ReplyOptions):
    """What one request asks for."""

    continue_final_message: bool = option(
        False,
        FLAG,
        "Go on with the last message, the assistant's, and start no new one.",
        "--continue",
    )
    ignore_eos: bool = option(False, FLAG, "Go on past end tokens, for timing.")
    logprobs: int | None = option(
        None, whole(0, 1000), "Report each token's log-probability and the N likeliest."
    )
    prompt_logprobs: int | None = option(
        None, whole(0, 1000), "The same, for each token of the prompt after the first."
    )

    schema: Any = option(None, kinds.SCHEMA, "Reply in JSON that fits this JSON Schema.")
    regex: str | None = option(None, kinds.REGEX, "Reply with text that this pattern matches.")
    choice: tuple[str, ...] | None = option(
        None, kinds.CHOICES, "Reply with the likeliest of these labels. Repeatable."
    )
    grammar: str | None = option(None, kinds.GRAMMAR, "Reply within this GBNF or Lark grammar.")

    tools: tuple[dict[str, Any], ...] = option((), kinds.TOOLS, "Offer these JSON-described tools.")
    tool_choice: str = option(
        "auto", kinds.TOOL_CHOICE, "auto, none, required, or the name of the tool to call."
    )
    parallel_tool_calls: bool = option(True, FLAG, "Allow more than one call in a reply.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tool_choice not in ("auto", "none"):
            if not self.tools:
                raise UsageError("--tool-choice needs --tools")
            if self.tool_choice not in ("required", *self.functions):
                raise UsageError(
                    f"--tool-choice is {self.tool_choice!r:.80}, which is no tool's name"
                )
        # A reply is a call or an answer, so a schema is beside the point when it must be a call.
        constraints = self.changed(*CONSTRAINTS)
        binding = constraints or ["--tool-choice"] * self.must_call
        clashes = constraints[1:] + self.changed("ignore_eos", "special")
        if constraints not in ([], ["--schema"]):
            clashes += self.changed("stop") + ["--tools"] * bool(self.functions)
        if binding and clashes:
            raise UsageError(f"{binding[0]} cannot be used with {clashes[0]}")

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """The tools that may be called, by name."""
        offered = (tool.get("function", tool) for tool in self.tools)
        return {} if self.tool_choice == "none" else {tool["name"]: tool for tool in offered}

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_bound(self) -> bool:
        """Whether the whole reply must fit a grammar."""
        return self.must_call or bool(self.changed(*CONSTRAINTS))


FIELD_NAMES = {flag_name(declared.name): declared.name for declared in fields(GenerationOptions)}
FIELD_NAMES["--continue"] = "continue_final_message"


@dataclass(frozen=True)
class ServerOptions(Options):
    """Where `serve` listens, and whom it answers."""

    host: str = option("127.0.0.1", kinds.word("ADDRESS"), "Listen on this address.")
    port: int = option(8080, whole(0, 65535), "Listen on this port; 0 takes a free one.")
    api_key: str | None = option(None, kinds.word("KEY"), "Require this bearer token.")
    cors_origin: tuple[str, ...] = option(
        (), kinds.ORIGINS, "Let pages of this origin, or * for any, call the server. Repeatable."
    )
    allow_host: tuple[str, ...] = option(
        (), kinds.HOSTS, "Also answer to this name, as a proxy may send it. Repeatable."
    )
    max_requests: int = option(256, whole(1, 4096), "Answer 429 with so many running or waiting.")


@dataclass(frozen=True)
class FramingOptions(Options):
    """How `batch` takes a line's prompt."""

    system: str | None = option(None, kinds.TEXT, "A system message, for the chat template.")
    raw: bool = option(False, FLAG, "Use no chat template, and read control tokens' spellings.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.raw and self.system is not None:
            raise UsageError("--system cannot be used with --raw")


@dataclass(frozen=True)
class BatchOptions(Options):
    """Where `batch` reads, writes and runs."""

    input: str | None = option(None, path(), "JSON Lines of prompts ('-' is stdin).", "-i")
    output: str | None = option(None, path(), "JSON Lines of results ('-' is stdout).", "-o")
    resume: bool = option(False, FLAG, "Continue the output after its last whole record.")
    overwrite: bool = option(False, FLAG, "Replace the output if it exists.")
    ray: str | None = option(None, kinds.word("ADDRESS"), "Run on this Ray cluster, or on 'auto'.")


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
