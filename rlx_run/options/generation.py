"""The options of one request: for a reply, a vector or a score."""

from functools import partial
from typing import Any, ClassVar, Literal

from rlx_run.errors import Message, Option, UsageError
from rlx_run.options import types
from rlx_run.options.base import (
    Options,
    output,
    prompting,
    reply,
    resources,
    sampling,
    structure,
)
from rlx_run.options.loading import SpeculationOptions
from rlx_run.options.types import FLAG, choice, integer, number, path

DEFAULT_DATE = "2024-07-26"
CHAT_REPLY_TOKENS = 4096  # a conversation's default for `max_tokens`
USUAL_SAMPLING = {"temperature": 0.7, "top_p": 0.9}  # and for a model that recommends none
constraint = partial(
    structure, kind="constraint", overrides=("constraint", "stop", "special", "tools")
)
Use = Literal["generate", "embed", "rerank"]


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
    max_tokens_per_doc: int | None = prompting(
        None, integer(1), "Score only so many of the first tokens of each document."
    )


class TemplateOptions(Options):
    """How a conversation becomes a prompt."""

    chat_template: str | None = prompting(
        None,
        path("FILE|NAME"),
        "Use a Jinja file, llama2, llama3 or chatml as the template.",
        kind="template",
        may_name_file=True,
        is_per_model=True,
    )
    chat_template_kwargs: dict[str, Any] | None = prompting(
        None, types.VARIABLES, "Give the chat template these variables.", kind="template"
    )
    date: str = prompting(
        DEFAULT_DATE, types.DATE, "The date for templates, or 'today'.", kind="template"
    )
    think: bool | None = prompting(
        None, FLAG, "Ask the model to reason first, or not to.", kind="template"
    )
    reasoning_effort: str | None = prompting(
        None,
        choice("minimal", "low", "medium", "high"),
        "Ask the model to reason first, and how long.",
    )
    think_budget: int | None = prompting(
        None, integer(0), "End any reasoning after so many tokens."
    )
    image_tokens: int = prompting(320, integer(1, 16384), "The most tokens for one picture.")
    describe_tools: bool = prompting(
        True, FLAG, "If the chat template ignores tools, describe them in the system message."
    )


class SamplingOptions(Options):
    """Those for which a server has defaults."""

    max_tokens: int = reply(512, integer(0), "The most tokens to generate.", "-n", in_requests=True)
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
        None, types.BIASES, "Add X to a token's logit; -100 all but bans it.", in_requests=False
    )
    stop: tuple[str, ...] = reply((), types.STOPS, "End the reply before this text. Repeatable.")


class ReplyOptions(SpeculationOptions, SamplingOptions, TemplateOptions):
    """How tokens are chosen, and when a reply ends."""

    special: bool = reply(False, FLAG, "Keep control tokens in the output.")


class GenerationOptions(ReplyOptions):
    """What one request asks for."""

    continue_final_message: bool = prompting(
        False, FLAG, "Continue the assistant's last message.", "--continue", kind="template"
    )
    suffix: str | None = prompting(
        None,
        types.TEXT,
        "Write what belongs between the prompt and this text.",
        overrides=("system", "template"),
    )
    truncate: str | None = prompting(
        None, types.PARTS, "Cut this part of a prompt that is too long."
    )
    ignore_eos: bool = reply(False, FLAG, "Go on past end tokens, for timing.", in_requests=True)
    cache_salt: str | None = resources(
        None,
        types.TEXT,
        "Share cached prompts only with requests that have the same salt.",
        in_requests=True,
    )
    logprobs: int | None = output(
        None, integer(0, 1000), "Report each token's log-probability and the N likeliest."
    )
    prompt_logprobs: int | None = output(
        None, integer(0, 1000), "Report the same for the prompt, from its second token."
    )
    logprob_tokens: bool = output(False, FLAG, "Give each token's text beside its log-probability.")

    schema: Any = constraint(
        None,
        types.SCHEMA,
        "Reply in JSON that fits this JSON Schema.",
        may_name_file=True,
        overrides=("constraint", "special"),
    )
    regex: str | None = constraint(None, types.REGEX, "Reply with text that this pattern matches.")
    choice: tuple[str, ...] | None = constraint(
        None, types.CHOICES, "Reply with the likeliest label. Give it once for each label."
    )
    choice_offset: dict[str, float] | None = structure(
        None, types.OFFSETS, "Add X to a label's log-probability. Repeatable."
    )
    grammar: str | None = constraint(
        None, types.GRAMMAR, "Reply within this GBNF or Lark grammar.", may_name_file=True
    )

    tools: tuple[dict[str, Any], ...] = structure(
        (),
        types.TOOLS,
        "Offer the tools that this JSON describes. Repeatable.",
        kind="template",
        may_name_file=True,
    )
    tool_choice: str = structure("auto", types.TOOL_CHOICE, "auto, none, required, or a tool.")
    parallel_tool_calls: bool = structure(True, FLAG, "Allow several calls in a reply.")

    def _check(self) -> None:
        if self.logprob_tokens and self.logprobs is None and self.prompt_logprobs is None:
            vars(self)["logprobs"] = 0
        if unknown := [one for one in self.choice_offset or () if one not in (self.choice or ())]:
            raise UsageError(
                Message("{choice_offset} has {!r:.80}, which is no {choice}", unknown[0])
            )
        if self.must_call:
            if not self.tools:
                raise UsageError(Message("{tool_choice} needs {tools}"))
            if self.tool_choice not in ("required", *self.functions):
                raise UsageError(
                    Message("{tool_choice} is {!r:.80}, which is no tool's name", self.tool_choice)
                )
        # A reply is a call or an answer, so a schema is beside the point when it must be a call.
        constraints = self.changed(*CONSTRAINTS)
        binding = constraints or ([Option("tool_choice")] if self.must_call else [])
        clashes = constraints[1:] + self.changed("ignore_eos", "special")
        if constraints not in ([], ["schema"]):
            clashes += self.changed("stop", "tools") if self.functions else self.changed("stop")
        if binding and clashes:
            raise UsageError(Message("{} cannot be used with {}", binding[0], clashes[0]))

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

    @property
    def is_constrained(self) -> bool:
        """Whether some of it must."""
        return self.is_bound or any(tool.get("strict") for tool in self.functions.values())

    @property
    def reasons(self) -> bool | None:
        """None leaves it to the model and its template."""
        return True if self.think is None and self.reasoning_effort else self.think


CONSTRAINTS = GenerationOptions.of_kind("constraint")
NEED_A_TEMPLATE = GenerationOptions.of_kind("template")
