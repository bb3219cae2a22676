"""The options that only commands take. They are here so that a settings file can be checked."""

from typing import Any

from rlx_run.errors import Message, UsageError
from rlx_run.options import types as types
from rlx_run.options.base import Options, options_in, output, prompting, resources
from rlx_run.options.generation import SamplingOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.options.types import FLAG, TEXT, integer, path, repeatable, word

own, model = options_in("Options"), options_in("Model")


class QuietOptions(Options):
    quiet: bool = output(False, FLAG, "Write nothing to stderr but errors.", "-q")


class ReportOptions(QuietOptions):
    json: bool = output(False, FLAG, "Print the result as JSON.")


class StreamOptions(ReportOptions):
    stream: bool = output(True, FLAG, "Print text as it comes, or at the end.")


class TextOptions(Options):
    prompt: tuple[str, ...] = prompting(
        (), repeatable(TEXT), "The text. With this flag, stdin is not read. Repeatable.", "-p"
    )
    prompt_file: tuple[str, ...] = prompting(
        (), repeatable(path()), "Add a file after the text; - is stdin. Repeatable.", "-f"
    )


class RawOptions(Options):
    raw: bool = prompting(
        False,
        FLAG,
        "Use no chat template, and allow control tokens.",
        overrides=("system", "template"),
    )


class SystemOptions(Options):
    system: str | None = prompting(None, TEXT, "The system message.", "-s", overrides=("raw",))


class FramingOptions(RawOptions, SystemOptions):
    """What is put around a prompt's text."""

    def _check(self) -> None:
        self.refuse_beside("system", "raw")


class ShownPromptOptions(Options):
    show_prompt: bool = prompting(False, FLAG, "Print the prompt as the model sees it, and stop.")


class PromptOptions(ShownPromptOptions, FramingOptions, TextOptions):
    messages: str | None = prompting(
        None,
        path(),
        "A conversation, as a JSON list of messages.",
        may_name_file=True,
        holds_input=True,
        overrides=("raw",),
    )
    image: tuple[str, ...] = prompting(
        (), repeatable(path()), "Show the model a picture, before the text. Repeatable."
    )
    prompt_ids: list[int] | None = prompting(
        None,
        types.TOKEN_IDS,
        "The prompt as token ids.",
        holds_input=True,
        overrides=("system", "template"),
    )

    def _check(self) -> None:
        super()._check()
        self.refuse_beside("prompt_ids", "prompt", "prompt_file", "messages", "system", "image")
        self.refuse_beside("image", "raw")
        self.refuse_beside("messages", "raw")


class ChatOptions(SystemOptions):
    history: str | None = own(
        None, path(), "Keep what you type here, to recall in later chats.", names_file=True
    )


class ServerOptions(Options):
    """Where `serve` listens, and whom it answers."""

    host: str = own("127.0.0.1", word("ADDRESS"), "Listen on this address.")
    port: int = own(8080, integer(0, 65535), "Listen on this port; 0 takes a free one.")
    api_key: tuple[str, ...] = own(
        (),
        repeatable(word("KEY")),
        "Require a key. Repeat it to give each client its own.",
        has_variable=True,
    )
    no_api_key: bool = own(False, FLAG, "Listen beyond this machine without making up a key.")
    cors_origin: tuple[str, ...] = own(
        (), types.ORIGINS, "Let pages of this origin, or * for any, call the server. Repeatable."
    )
    allow_host: tuple[str, ...] = own(
        (), types.HOSTS, "Also answer to this name, as a proxy may send it. Repeatable."
    )
    max_requests: int = own(
        256, integer(1, 4096), "The most requests running or waiting. More get status 429."
    )
    alias: str | None = own(
        None, word("NAME"), "The name that clients see for the first model.", is_flag_only=True
    )
    only_named: bool = own(False, FLAG, "Serve only the models on the command line.")
    embedding_weights: str | None = model(
        None, path("MODEL"), "Also serve this at /v1/embeddings.", may_name_file=True
    )
    rerank_weights: str | None = model(
        None, path("MODEL"), "Also serve this at /v1/rerank.", may_name_file=True
    )
    truncate: str | None = prompting(
        None,
        types.TRUNCATION,
        "Cut this part of a text too long to embed or rank; alone, its tail.",
    )


class ServedModelOptions(ModelOptions):
    weights: str | None = model(
        None,
        path("MODEL"),
        "A file, a folder, an alias or an owner/name. Repeatable; the first is the default.",
        "--model", "-w", "-m",
        has_variable=True,
        may_name_file=True,
        takes_more=True,
    )  # fmt: skip


class RequestDefaults(SystemOptions, SamplingOptions):
    """What `serve` gives to requests that omit it."""


class JobOptions(Options):
    resume: bool = own(
        False, FLAG, "Continue an output that was interrupted.", overrides=("overwrite",)
    )
    overwrite: bool = own(False, FLAG, "Replace the output if it exists.", overrides=("resume",))
    ray: str | None = own(None, word("ADDRESS"), "Run on this Ray cluster, or on 'auto'.")
    limit: int | None = own(None, integer(1), "Take only the first N rows.")
    encoding: str | None = own(None, types.ENCODING, "The encoding of text that is not UTF-8.")
    sheet: str | None = own(None, word("NAME"), "The sheet to read, in a workbook with several.")


class TextFileOptions(JobOptions):
    """What `embed` and `rerank` read and write."""

    text: tuple[str, ...] = own((), repeatable(TEXT), "A text, as an argument is. Repeatable.")
    input: str | None = own(
        None,
        path(),
        "A file with a text on each line, a table or a folder; - is stdin.",
        "-i",
        holds_input=True,
    )
    column: str | None = own(None, word("NAME"), "The column that has the texts; by default, text.")
    output: str | None = own(None, path(), "The .npy or .jsonl file to write; - is stdout.", "-o")

    def _check(self) -> None:
        if self.text and (clash := self.changed("input", "column", "limit", "encoding", "sheet")):
            raise UsageError(Message("{} cannot be used with texts as arguments", clash[0]))


class ChunkOptions(Options):
    chunk: bool = prompting(
        False, FLAG, "Split long texts into passages that fit the model.", overrides=("truncate",)
    )


class TopOptions(Options):
    top: int | None = own(None, integer(1), "Show only so many of the best.")


class BatchOptions(ShownPromptOptions, JobOptions):
    """What `batch` and `eval` read and write."""

    input: str | None = own(
        None,
        path(),
        "A CSV, Excel, Parquet or JSON file, or a folder; - is stdin.",
        "-i",
        holds_input=True,
    )
    output: str | None = own(
        None, path(), "The .csv, .xlsx, .parquet or .jsonl file to write; - is stdout.", "-o"
    )
    template: str | None = own(None, TEXT, "Each row's prompt, with {column} for a cell's text.")
    image_column: tuple[str, ...] = own(
        (),
        repeatable(word("COLUMN")),
        "A column of pictures' paths; by default, image. Repeatable.",
    )
    expected: tuple[str, ...] = own(
        (),
        repeatable(word("COLUMN")),
        "The column with the right answers. With a schema, give one for each property.",
    )
    examples: str | None = own(
        None, path(), "Labelled rows to show the model before each row.", may_name_file=True
    )
    calibrate: str | None = own(
        None,
        path(),
        "Labelled rows from which to fit an offset for each label.",
        may_name_file=True,
    )
    retry_failed: bool = own(
        False, FLAG, "Keep the output's good rows, and run the others.", overrides=("overwrite",)
    )

    def _check(self) -> None:
        self.refuse_beside("retry_failed", "overwrite")


class EvalOptions(Options):
    """What `eval` does with its scores."""

    min_accuracy: float | None = own(
        None, types.number(0, 1), "Exit with status 5 if the accuracy is below X."
    )
    baseline: str | None = own(
        None, path(), "An earlier --output to compare with, row by row.", may_name_file=True
    )
    report: str | None = output(None, path(), "Write a report with plots, as one HTML file.")
    junit: str | None = output(None, path(), "Write the result as JUnit XML, for a CI system.")


class BenchOptions(Options):
    """The work that `bench` times."""

    prompt_tokens: int = own(512, integer(1), "Tokens of prefill to time.")
    decode_tokens: int = own(128, integer(1), "Steps of decoding to time.", "-n")
    depth: int = own(0, integer(0), "Tokens already in the context.")
    parallel: int = own(1, integer(1, 256), "Sequences that decode at once.")
    repeats: int = own(3, integer(1, 1000), "Runs to take the median of.")
    profile: bool = own(False, FLAG, "Also report the time in each kind of operation.")


class BenchModelOptions(ModelOptions):
    threads: Any = resources(
        None,
        types.THREAD_COUNTS,
        "Threads to use. Give several counts to compare.",
        "-t",
        has_variable=True,
    )


class PerplexityOptions(Options):
    """How `perplexity` scores a text."""

    input: str | None = own(
        None, path(), "The file of text to score; - is stdin.", "-i", holds_input=True
    )
    window: int | None = own(
        None, integer(1), "Tokens scored before the context starts anew; by default, 512."
    )
    kl: bool = own(False, FLAG, "Also report the mean KL divergence from --no-packed.")


class ConvertOptions(Options):
    output: str | None = own(None, path(), "The GGUF to write.", "-o")
    overwrite: bool = own(False, FLAG, "Replace the output if it exists.", overrides=("resume",))


class CacheOptions(Options):
    cache_dir: str | None = own(
        None, path("FOLDER"), "The folder of the prompt cache.", has_variable=True, names_file=True
    )
    clear: bool = own(
        False, FLAG, "Remove every cached prompt, and nothing else.", is_flag_only=True
    )


class PullOptions(Options):
    alias: str | None = own(
        None, word("NAME"), "Save this short name for it in your settings.", is_flag_only=True
    )
    images: bool = own(False, FLAG, "Also download a GGUF model's image encoder.")


class RemoveOptions(Options):
    yes: bool = own(False, FLAG, "Delete without asking.", "-y", is_flag_only=True)


class ConfigOptions(Options):
    command: str = own("run", word("NAME"), "Show the values for this command.")
