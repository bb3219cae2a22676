"""The runner that every family shares."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

from rlx_run.backends.base import Backend, prefill
from rlx_run.backends.resources import UNSHARED, Resources
from rlx_run.backends.span import Sequence as TokenSequence
from rlx_run.backends.span import Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.disk import DiskCache
from rlx_run.engine.cache.folder import CacheFolder
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.draft_model.model import DraftModel
from rlx_run.engine.draft_model.own_block import OwnBlock
from rlx_run.engine.engine import Engine
from rlx_run.engine.request import Request
from rlx_run.engine.sampling import TokenLogprob
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.native import ARITHMETIC_VERSION, standard_floats
from rlx_run.options.generation import GenerationOptions, RerankOptions, VectorOptions
from rlx_run.options.keywords import GenerationKeywords, Parsed
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.async_stream import AsyncStream
from rlx_run.runner.cache_memory import CacheMemory
from rlx_run.runner.checks import check_ids, check_memory, check_prompt
from rlx_run.runner.driver import Driver
from rlx_run.runner.embedder import Embedder, Ranked, texts_of
from rlx_run.runner.many import ahead, check_several, row_weight, seeded
from rlx_run.runner.results import Generation
from rlx_run.runner.seeing import Seeing
from rlx_run.runner.source import ModelSource
from rlx_run.runner.stream import Stream
from rlx_run.text.chat.inputs import (
    PromptInput,
    as_messages,
    conversation_of,
    make_prompt,
    token_ids,
)
from rlx_run.text.chat.messages import Turn, clean_messages
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.constraints import Constraints
from rlx_run.text.reasoning import prompt_end
from rlx_run.text.reply import Reply

if TYPE_CHECKING:
    from rlx_run.runner.questions import Label, Labelled


class LlamaBaseRunner:
    """A loaded model. Threads may share one, and their requests then share steps.

    Get one from `load`, or from a family's builder. The keyword options of its methods are the
    generation flags, in snake case.
    """

    FAMILY: ClassVar[str] = "run"

    def __init__(
        self,
        source: ModelSource,
        options: ModelOptions,
        progress: Progress,
        shared: Resources = UNSHARED,
    ) -> None:
        if source.use != "generate" and (unusable := options.changed("draft_weights", "cache_dir")):
            log.warning(Message("{} has no effect on a model that writes no text", unusable[0]))
            options = replace(options, draft_weights=None, cache_dir=None, cache_size=None)
        self.config = source.config
        self.name = source.name
        self.tokenizer = source.tokenizer
        self.max_seq = source.context_limit(options.max_seq)
        backend, draft_model = _load(source, options, progress, shared)
        self.model_options = options
        self._kv_tokens = backend.budget.kv_tokens
        self.backend = backend.name
        self._driver = Driver(
            Engine(
                backend, options.prefill_chunk, _disk_cache(source, options, backend), draft_model
            )
        )
        self.cache_memory = CacheMemory(self._driver)
        self.source, self.require = source, source.require
        self._embedder = None if source.use == "generate" else Embedder(source, self._driver)
        self._constraints = Constraints(self.tokenizer, self.config.vocab_size)
        self._progress = progress
        self.seeing = Seeing(source.image_encoder, backend.name, options, progress)
        self._by_hand: Span | None = None  # the last that `prefill` or `decode` ran
        self._load_s = time.perf_counter() - source.opened_at

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the threads."""
        self._driver.close()
        self._by_hand = None

    @property
    def inner(self) -> "LlamaBaseRunner":
        """The shared runner, which a family's runner is."""
        return self

    def generate(
        self, prompt: PromptInput, **options: Unpack[GenerationKeywords[Parsed]]
    ) -> Generation[Parsed]:
        """Continues raw text or token ids, or answers a list of messages."""
        with self.stream(prompt, **options) as stream:
            return stream.result()

    def chat(
        self,
        messages: str | Sequence[Turn],
        *,
        images: Iterable[Any] = (),
        **options: Unpack[GenerationKeywords[Parsed]],
    ) -> Generation[Parsed]:
        """Answers a conversation, or text as a user's turn, through the chat template.

        `images` go before the text of the last turn. Each is a path, bytes or one of Pillow's.
        """
        return self.generate(conversation_of(messages, images), **options)

    def stream(
        self, prompt: PromptInput, **options: Unpack[GenerationKeywords[Parsed]]
    ) -> Stream[Parsed]:
        """As `generate`, a piece of text at a time."""
        self.require("generate")
        checked = GenerationOptions.from_keywords(options)
        return self.submit(make_prompt(self.tokenizer, prompt, checked, self.max_seq), checked)

    async def agenerate(
        self, prompt: PromptInput, **options: Unpack[GenerationKeywords[Parsed]]
    ) -> Generation[Parsed]:
        """`generate` for asyncio. Cancelling the task ends the generation."""
        return await self.astream(prompt, **options).result()

    async def achat(
        self,
        messages: str | Sequence[Turn],
        *,
        images: Iterable[Any] = (),
        **options: Unpack[GenerationKeywords[Parsed]],
    ) -> Generation[Parsed]:
        """`chat` for asyncio."""
        return await self.agenerate(conversation_of(messages, images), **options)

    def astream(
        self, prompt: PromptInput, **options: Unpack[GenerationKeywords[Parsed]]
    ) -> AsyncStream[Parsed]:
        """`stream` for `async for`."""
        return AsyncStream(lambda: self.stream(prompt, **options))

    def generate_many(
        self, prompts: Iterable[PromptInput], **options: Unpack[GenerationKeywords[Parsed]]
    ) -> Iterator[Generation[Parsed]]:
        """`generate` for each prompt, in order, and many at a time. Each has a seed of its own."""
        check_several(prompts, "generate")
        job = GenerationOptions.from_keywords(options)
        make = partial(make_prompt, self.tokenizer, options=job, max_seq=self.max_seq)
        return self.answer_many(make, prompts, job)

    def chat_many(
        self,
        conversations: Iterable[str | Sequence[Turn]],
        **options: Unpack[GenerationKeywords[Parsed]],
    ) -> Iterator[Generation[Parsed]]:
        """`chat` for each conversation or text, in order, and many at a time."""
        check_several(conversations, "chat")
        job = GenerationOptions.from_keywords(options)

        def make(given: str | Sequence[Turn]) -> Prompt:
            return make_prompt(
                self.tokenizer, clean_messages(as_messages(given)), job, self.max_seq
            )

        return self.answer_many(make, conversations, job)

    def label(
        self,
        texts: Iterable[Any],
        labels: Iterable[Any],
        *,
        template: str = "{text}",
        system: str | None = None,
        examples: "Labelled" = (),
        calibrate: "Labelled | None" = None,
        **options: Unpack[GenerationKeywords[Any]],
    ) -> "list[Label | None]":
        """The likeliest label for each text or row, as in `batch`. An empty text gets None."""
        from rlx_run.runner.questions import Label, Question, items_of, labels_of
        from rlx_run.text.answers import AnswerKey

        job = GenerationOptions.from_keywords({**options, "choice": labels_of(labels)})
        question = Question(self, template, system, job, AnswerKey(["label"], job))
        prompts = list(map(question.prompt_for, items_of(texts, "texts")))
        question.learn(examples, calibrate)
        return [Label.of(one) if one else None for one in question.answers(prompts, "texts")]

    def answer_many(
        self, make: Callable[[Any], Prompt], inputs: Iterable[Any], job: GenerationOptions
    ) -> Iterator[Generation]:
        """What the methods for many prompts share. `make` turns each input into a prompt."""
        self.require("generate")

        def start(row: int, given: Any) -> Stream | RlxError:
            try:
                return self.submit(make(given), seeded(job, row), cache_prompt=False, job=job)
            except RlxError as error:  # in its turn, so that the results before it are not lost
                return error.within(f"prompt {row + 1}")

        def finish(started: Stream | RlxError) -> Generation:
            if isinstance(started, RlxError):
                raise started
            return started.result()

        def weight(started: Stream | RlxError) -> int:
            return row_weight(isinstance(started, Stream) and started.has_pictures)

        return map(finish, ahead(itertools.starmap(start, enumerate(inputs)), weight=weight))

    def score(self, prompt: PromptInput, top: int = 0) -> list[TokenLogprob]:
        """Each token's log-probability, from the second on, with the `top` likeliest there."""
        return self.generate(prompt, max_tokens=0, prompt_logprobs=top).prompt_logprobs or []

    def embed(
        self,
        texts: Iterable[str],
        *,
        truncate: bool | str = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """A row of float32 for each text, pooled and normalized as the model's files say."""
        self.require("embed")
        given = {"truncate": truncate, "prompt_name": prompt_name, "dimensions": dimensions}
        return self.embedder.embed(
            texts_of(texts, "texts"), VectorOptions.from_keywords(given)
        ).rows

    def passages(self, text: str, *, prompt_name: str | None = None) -> list[str]:
        """The text in parts that `embed` takes whole, split at paragraphs or sentences."""
        self.require("embed")
        spans = self.embedder.framer.passages(text, VectorOptions(prompt_name=prompt_name))
        return [text[start:end] for start, end in spans]

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | str = False,
        prompt_name: str | None = None,
    ) -> list[Ranked]:
        """Each document's `index` and `relevance_score`, best first."""
        self.require("rerank")
        given = {"truncate": truncate, "prompt_name": prompt_name, "query": query}
        return self.embedder.embed(
            texts_of(documents, "documents"), RerankOptions.from_keywords(given)
        ).ranked()

    @property
    def embedder(self) -> Embedder:
        """`embed` and `rerank`, for the commands."""
        if self._embedder is None:
            self.require("embed")
        assert self._embedder
        return self._embedder

    def with_recommended(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, over the model's recommended sampling unless they give a temperature.

        A choice is the likeliest label, so it takes no recommendation either.
        """
        given = {name: value for name, value in options.items() if value is not None}
        return (
            given if given.keys() & {"temperature", "choice"} else self.source.recommended | given
        )

    def stats(self) -> dict[str, int]:
        """Counts of requests and pages now, and of steps and tokens so far."""
        return self._driver.engine.stats()

    def generate_packed(
        self,
        prompt_ids: Sequence[int],
        max_tokens: int,
        on_token: Callable[[int], object] | None = None,
    ) -> list[int]:
        """Greedy ids, up to and with an end token. `on_token` sees each as it is made."""
        with self.stream(token_ids(prompt_ids), max_tokens=max_tokens) as stream:
            for token in stream.tokens():
                if on_token:
                    on_token(token.id)
            return stream.result().token_ids

    def prefill(self, prompt_ids: Sequence[int]) -> Floats:
        """Starts the runner's own sequence anew, and returns the logits that follow it."""
        return self._extend(token_ids(prompt_ids), anew=True)

    def decode(self, token_id: int) -> Floats:
        """Adds a token to the sequence that `prefill` began, and returns the next logits."""
        return self._extend(token_ids([token_id]), anew=False)

    @property
    def max_length(self) -> int:
        """The most tokens that one sequence may have, in this context and this memory."""
        return min(self.max_seq, self._kv_tokens)

    @standard_floats()
    def submit(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        cache_prompt: bool = True,
        job: object = None,
    ) -> Stream:
        """`stream`, for the commands, which make their own prompts. A job's rows share a `job`."""
        self.require("generate")
        check_prompt(prompt, self.config, self.max_seq)
        check_memory(len(prompt.ids), self._driver.engine.backend)
        check_ids(options.logit_bias or (), self.config)
        if self.model_options.draft_weights and not options.speculate:
            log.warning(Message("{no_speculate} leaves {draft_weights} unused"))
        reply = Reply(prompt, options, self._constraints.for_reply(prompt, options))
        lease = Lease(cache_prompt, options.cache_salt or "", prompt_end(prompt), job)
        request = Request(prompt.ids, lease, options, reply, self.max_seq, self._kv_tokens)
        if prompt.pictures:
            request.layout = self.seeing.layout_of(prompt, self._driver.engine, lease.salt)
        return Stream(prompt, request, reply, self._driver, self._progress, self._load_s)

    def step(self) -> bool:
        """Runs a step for a caller that polls its streams. False once all of them have ended."""
        self._driver.step()
        return not self._driver.engine.is_idle

    def _extend(self, ids: list[int], anew: bool) -> Floats:
        self.require("generate")
        with self._driver.turn() as engine:
            assert engine
            last = Span(TokenSequence(), [], 0, 0) if anew else self._by_hand
            if last is None:
                raise UsageError("decode continues a sequence; call prefill first")
            check_prompt(Prompt(self.tokenizer, None, ids), self.config, self.max_seq, last.end)
            check_memory(last.end + len(ids), engine.backend)
            span = Span(last.sequence, ids, last.end, wanted=1)
            *_, logits = prefill(engine.backend, span, engine.prefill_chunk)
            self._by_hand = span
            return logits.ravel()


def _load(
    source: ModelSource, options: ModelOptions, progress: Progress, shared: Resources
) -> tuple[Backend, DraftModel | None]:
    if options.draft_weights and options.speculate and not source.draft_file:
        from rlx_run.runner.drafting import load_with_draft_model

        return load_with_draft_model(source, options, progress, shared)
    backend = source.load(options, progress, shared)
    return backend, OwnBlock(backend.draft_block) if backend.draft_block else None


def _disk_cache(source: ModelSource, options: ModelOptions, backend: Backend) -> DiskCache | None:
    if options.cache_dir is None:
        if options.cache_size:
            log.warning(Message("{cache_size} has no effect without {cache_dir}"))
        return None
    device = "cpu" if backend.name.startswith("cpu") else backend.name  # tiers give the same bits
    identity = f"{source.certain_identity} {options.packed} {device} {ARITHMETIC_VERSION}"
    return DiskCache(
        CacheFolder(options.cache_dir, options.cache_size, source.name, identity, backend.groups)
    )
