"""`llama2`, `llama32`, `bonsai` and `run`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rlx_run.cli import terminal
from rlx_run.cli.command import Invocation
from rlx_run.cli.inputs import read_input, read_pictures, read_prompt, warn_of_unread_stdin
from rlx_run.errors import CutShortError, Message, RlxError, UsageError, log
from rlx_run.families import Family
from rlx_run.files import parse_json
from rlx_run.options.commands import PromptOptions, StreamOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.loading import ModelOptions

if TYPE_CHECKING:
    from rlx_run.runner.results import Generation
    from rlx_run.runner.stream import Stream
    from rlx_run.text.chat.prompt import Prompt

EXAMPLES = """\
rlx-run {name} MODEL "Name three rivers."
git diff | rlx-run {name} MODEL "Summarise this change."
rlx-run {name} MODEL "Is this spam? You won!" --choice yes --choice no
rlx-run {name} MODEL "Extract the total." -f invoice.txt --schema total.json"""


def generate(
    family: Family,
    model: ModelOptions,
    given: PromptOptions,
    options: GenerationOptions,
    output: StreamOptions,
    invocation: Invocation,
) -> None:
    model.required_weights()
    if (
        flags := options.changed("logprob_tokens", "logprobs", "prompt_logprobs")
    ) and not output.json:
        raise UsageError(Message("{} needs {json}, which is where they are printed", flags[0]))
    from rlx_run.runner.checks import check_prompt, suggesting_truncation
    from rlx_run.text.chat.inputs import conversation_of, user_prompt

    pictures = read_pictures(given)  # First, since one may be what stdin holds.
    content = _read(given, invocation, may_be_empty=given.raw or options.suffix is not None)
    if pictures:
        content, model = conversation_of(content, pictures), model.for_pictures()
    builder = family.builder(**vars(model))
    source = builder.progress(terminal.progress).open_source("generate")
    max_seq = model.max_seq or source.config.context_length
    prompt = user_prompt(source.tokenizer, content, options, given.system, given.raw, max_seq)
    with suggesting_truncation(options):
        check_prompt(prompt, source.config, max_seq)
    if prompt.truncated_tokens:
        cut = f"{prompt.truncated_tokens:,} tokens were cut from the {options.truncate}"
        log.warning("%s of the prompt, to leave room for the reply", cut)
    if given.show_prompt:
        show_prompt(prompt, options, output.json)
        warn_of_unread_stdin()
        return

    with builder.runner_type(source, model, terminal.progress) as runner:
        warned = warn_of_unread_stdin()
        result = _print(
            runner.submit(prompt, options, cache_prompt=model.cache_dir is not None), output
        )
    if not warned:  # a slow writer may have caught up
        warn_of_unread_stdin()
    result.check_whole()
    if result.out_of_memory:
        raise CutShortError(
            Message(
                "the reply was cut short: the memory is full, at {} tokens; raise "
                "{kv_cache_size} or {max_memory_gb}, or free some",
                runner.max_length,
            )
        )
    if result.finish_reason == "length":
        is_early = len(result.token_ids) < options.max_tokens
        cause = f"the context is full, at {runner.max_seq} tokens"
        if result.reasoning and not (result.text or output.json):
            raise CutShortError(
                Message(
                    "there is no answer, because the model was still thinking; {}, or pass "
                    "{no_think}",
                    cause if is_early else "raise --max-tokens",
                )
            )
        if is_early:
            log.warning("the reply was cut short: %s", cause)
    is_meant_raw = given.raw or options.suffix is not None
    log.info("%s", _summary(result, bool(prompt.text and not prompt.is_chat and not is_meant_raw)))


def show_prompt(prompt: "Prompt", options: GenerationOptions, as_json: bool) -> None:
    text = prompt.text or prompt.tokenizer.decode(prompt.ids, special=True)
    if as_json:
        truncated = {"truncated_tokens": prompt.truncated_tokens} if options.truncate else {}
        terminal.write_json({"prompt": text, "prompt_token_ids": prompt.plain_ids} | truncated)
    else:
        terminal.write(text + "\n")


def _read(given: PromptOptions, invocation: Invocation, may_be_empty: bool) -> Any:
    """Ids, messages or text. Read before the model, so that a mistake shows at once."""
    if given.prompt_ids is not None:
        return given.prompt_ids
    messages = None if given.messages is None else _read_messages(given.messages)
    if messages and not given.prompt and not given.prompt_file:
        return messages
    if not (text := read_prompt(given, invocation)) and not may_be_empty:
        raise UsageError("the prompt is empty")
    return [*messages, {"role": "user", "content": text}] if messages else text


def _read_messages(name: str) -> list[dict[str, Any]]:
    from rlx_run.runner.conversation import messages_in
    from rlx_run.text.chat.messages import clean_messages

    return clean_messages(messages_in(parse_json(read_input(name), name), name))


def _print(stream: "Stream", output: StreamOptions) -> "Generation":
    if output.json:
        terminal.write_json((result := stream.result()).to_dict())
        return result
    mid_line = mid_aside = False
    try:
        for token in stream.tokens():
            if token.reasoning and not output.quiet:
                terminal.write_aside(token.reasoning)
                mid_aside = not token.reasoning.endswith("\n")
            if token.text and mid_aside:
                terminal.write_aside("\n")
                mid_aside = False
            if token.text and output.stream:
                terminal.write(token.text)
                mid_line = True
    except (RlxError, KeyboardInterrupt):
        if mid_line:
            terminal.write("\n")
        raise
    finally:
        if mid_aside:
            terminal.write_aside("\n")
    result = stream.result()
    if result.text or not result.tool_calls:
        terminal.write(("" if output.stream else result.text) + "\n")
    for call in result.tool_calls:
        terminal.write_json(asdict(call))
    return result


def _summary(result: "Generation", untemplated: bool) -> str:
    timings, prompt, new = result.timings, len(result.prompt_token_ids), len(result.token_ids)
    is_stepwise = new > 1 and result.choice_probabilities is None
    parts = [
        f"loaded in {timings.load_s:.2f} s",
        *([f"{cached} tokens cached"] if (cached := result.cached_tokens) else []),
        f"{prompt - cached} prompt tokens"
        + (f" at {(prompt - cached) / timings.prefill_s:,.0f}/s" if new else ""),
        f"{new} new" + (f" at {(new - 1) / timings.decode_s:,.1f}/s" if is_stepwise else ""),
        *([f"{timings.accepted_tokens} from drafts"] if timings.accepted_tokens else []),
        *(["no chat template"] if untemplated else []),
        f"finish: {'out of memory' if result.out_of_memory else result.finish_reason}",
        *([] if result.seed is None else [f"seed {result.seed}"]),
        result.backend,
    ]
    return ", ".join(parts)
