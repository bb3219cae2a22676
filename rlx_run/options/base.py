"""Each option, declared once. The CLI's flags and the library's arguments derive from these."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

from rlx_run.errors import UsageError
from rlx_run.options import types as types
from rlx_run.options.types import FLAG, SIZE, OptionType, choice, integer, number, path

DEFAULT_DATE = "2024-07-26"
CHAT_REPLY_TOKENS = 4096  # a conversation's default for `max_tokens`
USUAL_SAMPLING = {"temperature": 0.7, "top_p": 0.9}  # and for a model that recommends none
CONSTRAINTS = ("schema", "regex", "choice", "grammar")
NEED_A_TEMPLATE = ("chat_template", "think", "date", "tools", "continue_final_message")
Use = Literal["generate", "embed", "rerank"]


class Declaration(NamedTuple):
    default: Any
    type: OptionType
    help: str
    other_flags: tuple[str, ...]
    section: str  # of --help


def options_in(section: str) -> Callable[..., Any]:
    """Returns a function that declares an option, as a field of a dataclass."""

    def declare(default: Any, type: OptionType, help: str, *other_flags: str) -> Any:
        declaration = Declaration(default, type, help, other_flags, section)
        return field(default=default, metadata={"declaration": declaration})

    return declare


model = options_in("Model")
resources = options_in("Speed and memory")
prompting = options_in("Prompt")
reply = options_in("Reply")
sampling = options_in("Sampling")
structure = options_in("Structured output and tools")
output = options_in("Output")


def did_you_mean(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word."""
    return "".join(f"; did you mean {match}?" for match in get_close_matches(word, known, 1))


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


def checked(declaration: Declaration, value: Any, name: str) -> Any:
    """The value in its normal form. `name` is what an error calls the option."""
    try:
        return declaration.default if value is None else declaration.type.clean(value)
    except (ValueError, TypeError, OverflowError):
        raise UsageError(f"{name} must be {declaration.type.expected}, not {value!r:.80}") from None


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Each subclass is a frozen dataclass of declared options, which are checked when it is made.

    Their methods are written once, since generating them for each would add 20 ms to every run.
    """

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or one is generated too
        dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, /, **values: Any) -> None:
        known = self.declarations()
        if unknown := [name for name in values if name not in known]:
            hint = did_you_mean(unknown[0], known) or f"; the options are {', '.join(known)}"
            raise UsageError(f"unknown option {unknown[0]!r}{hint}")
        for name, declaration in known.items():
            vars(self)[name] = checked(declaration, values.get(name), flag_name(name))
        self._check()

    def _check(self) -> None:
        """Refuses options that are at odds with each other."""

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"

    @classmethod
    @cache
    def declarations(cls) -> dict[str, Declaration]:
        return {one.name: one.metadata["declaration"] for one in fields(cls)}  # type: ignore[arg-type]

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any]) -> Self:
        """For values whose types only the constructor can check."""
        return cls(**values)

    def picked(self, names: Collection[str]) -> dict[str, Any]:
        """Those of its options that are named, as keywords."""
        return {name: value for name, value in vars(self).items() if name in names}

    def changed(self, *names: str) -> list[str]:
        """The flags, among those named, that are not at their defaults."""
        return [flag_name(n) for n in names if getattr(self, n) != getattr(type(self), n)]


class WeightsOptions(Options):
    weights: str | None = model(
        None,
        path("MODEL"),
        "A file, a folder, an alias, or a Hugging Face owner/name[@revision][:TYPE].",
        "--model", "-w", "-m",
    )  # fmt: skip

    def required_weights(self) -> str:
        if self.weights is None:
            raise UsageError(
                "no model was given; name a file, a folder or an owner/name "
                "as the first argument, or with --weights"
            )
        return self.weights


class SourceOptions(WeightsOptions):
    """Where a model comes from."""

    tokenizer: str | None = model(
        None, path(), "Use this tokenizer: a .json, .model or .bin file, a GGUF or a folder."
    )
    config: Any = model(None, types.CONFIG, "Use this config.json in place of the model's own.")
    format: str | None = model(
        None, choice("gguf", "safetensors", "llama2c"), "Read the weights as this format."
    )


class WeightTypeOptions(SourceOptions):
    quantize: str | None = model(
        None,
        choice("F16", "BF16", "Q8_0", "Q4_0", "Q1_0", "Q2_0"),
        "Convert the weight matrices to this type.",
    )


class ModelOptions(WeightTypeOptions):
    """How a model is loaded and run."""

    packed: bool = model(True, FLAG, "Keep the weights as stored, or expand them to F32.")
    max_seq: int | None = model(
        None, integer(1, 2**31 - 1), "The context size in tokens; by default, the model's.", "-c"
    )
    lora: tuple[types.Lora, ...] = model(
        (), types.LORAS, "Apply a LoRA adapter: a GGUF or a PEFT folder. May be repeated."
    )
    device: tuple[str, ...] = resources(
        ("cpu",), types.DEVICES, "cpu, gpu, auto, reference, or a list to try."
    )
    threads: int | None = resources(
        None, integer(1, 1024), "Threads to use; by default, one for each fast core.", "-t"
    )
    prefill_chunk: int = resources(256, integer(1), "The most tokens in one step.")
    max_memory_gb: float | None = resources(
        None, number(0, 1e6, above=True), "A memory budget. Weights past it stay in their file."
    )
    kv_cache_size: int | None = resources(None, SIZE, "The most memory for the KV cache.")
    kv_type: str = resources("f16", choice("f16", "q8"), "q8 is faster in long contexts.")
    cache_dir: str | None = resources(
        None, path("FOLDER"), "Keep computed prompts here, for later runs to reuse."
    )
    cache_size: int | None = resources(None, SIZE, "The size of --cache-dir; by default, 2GB.")
    draft_weights: str | None = resources(
        None, path("MODEL"), "A smaller model of the same family, which speeds up replies."
    )


class EmbeddingOptions(Options):
    """How a text becomes the input of a model that embeds or ranks."""

    USE: ClassVar[Use]
    truncate: str | None = prompting(
        None, types.TRUNCATION, "Cut this part of a text that is too long; alone, its tail."
    )
    prompt_name: str | None = prompting(
        None, types.word("NAME"), "Put this prompt from the model's files, such as query, first."
    )


class VectorOptions(EmbeddingOptions):
    USE = "embed"
    dimensions: int | None = output(None, integer(1), "Keep only the first values of each vector.")


class RerankOptions(EmbeddingOptions):
    USE = "rerank"
    query: str | None = prompting(None, types.TEXT, "What the documents are scored against.")


class TemplateOptions(Options):
    """How a conversation becomes a prompt."""

    chat_template: str | None = prompting(
        None, path("FILE|NAME"), "Use a Jinja file, llama2, llama3 or chatml as the template."
    )
    date: str = prompting(DEFAULT_DATE, types.DATE, "The date for templates, or 'today'.")
    think: bool | None = prompting(None, FLAG, "Ask the model to reason first, or not to.")
    think_budget: int | None = prompting(
        None, integer(0), "End any reasoning after so many tokens."
    )
    describe_tools: bool = prompting(
        True, FLAG, "If the chat template ignores tools, describe them in the system message."
    )


class SamplingOptions(Options):
    """Those for which a server has defaults."""

    max_tokens: int = reply(512, integer(0), "The most tokens to generate.", "-n")
    temperature: float = sampling(
        0.0, number(0, 1000), "Randomness; 0 takes the likeliest token.", "--temp"
    )
    top_k: int = sampling(0, integer(0), "Sample from the N likeliest tokens; 0 is all.")
    top_p: float = sampling(
        1.0, number(0, 1, above=True), "Sample from the top X of the probability."
    )
    min_p: float = sampling(0.0, number(0, 1), "Drop tokens below X times the likeliest.")
    repeat_penalty: float = sampling(1.0, number(0.01, 100), "Divide seen tokens' logits by X.")
    presence_penalty: float = sampling(
        0.0, number(-100, 100), "Subtract X from tokens already in the reply."
    )
    frequency_penalty: float = sampling(
        0.0, number(-100, 100), "Subtract X for each use in the reply."
    )
    seed: int | None = sampling(None, integer(0, 2**64 - 1), "The seed for sampling.")
    logit_bias: dict[int, float] | None = sampling(
        None, types.BIASES, "Add X to a token's logit; -100 all but bans it."
    )
    stop: tuple[str, ...] = reply((), types.STOPS, "End the reply before this text. Repeatable.")


class ReplyOptions(SamplingOptions, TemplateOptions):
    """How tokens are chosen, and when a reply ends."""

    special: bool = reply(False, FLAG, "Keep control tokens in the output.")
    speculate: bool = resources(True, FLAG, "Check several draft tokens in a step.")


class GenerationOptions(ReplyOptions):
    """What one request asks for."""

    continue_final_message: bool = prompting(
        False, FLAG, "Continue the assistant's last message.", "--continue"
    )
    truncate: str | None = prompting(
        None, types.PARTS, "Cut this part of a prompt that is too long."
    )
    ignore_eos: bool = reply(False, FLAG, "Go on past end tokens, for timing.")
    cache_salt: str | None = resources(
        None, types.TEXT, "Share cached prompts only with requests that have the same salt."
    )
    logprobs: int | None = output(
        None, integer(0, 1000), "Report each token's log-probability and the N likeliest."
    )
    prompt_logprobs: int | None = output(
        None, integer(0, 1000), "Report the same for the prompt, from its second token."
    )
    logprob_tokens: bool = output(False, FLAG, "Give each token's text beside its log-probability.")

    schema: Any = structure(None, types.SCHEMA, "Reply in JSON that fits this JSON Schema.")
    regex: str | None = structure(None, types.REGEX, "Reply with text that this pattern matches.")
    choice: tuple[str, ...] | None = structure(
        None, types.CHOICES, "Reply with the likeliest label. Give it once for each label."
    )
    grammar: str | None = structure(None, types.GRAMMAR, "Reply within this GBNF or Lark grammar.")

    tools: tuple[dict[str, Any], ...] = structure(
        (), types.TOOLS, "Offer the tools that this JSON describes. Repeatable."
    )
    tool_choice: str = structure("auto", types.TOOL_CHOICE, "auto, none, required, or a tool.")
    parallel_tool_calls: bool = structure(True, FLAG, "Allow several calls in a reply.")

    def _check(self) -> None:
        if self.logprob_tokens and self.logprobs is None and self.prompt_logprobs is None:
            vars(self)["logprobs"] = 0
        if self.must_call:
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


FIELD_NAMES = {flag_name(name): name for name in GenerationOptions.declarations()}
FIELD_NAMES["--continue"] = "continue_final_message"
