"""Turns a text, or a query and a document, into the input of a model that embeds or ranks."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.embedding_keys import LOWERCASES
from rlx_run.checkpoint.vocabulary import ENDING_KEY, USUAL_ENDING
from rlx_run.errors import Message, PromptTooLongError, RlxError, UsageError
from rlx_run.model.pooling import PoolingConfig
from rlx_run.options.generation import EmbeddingOptions, RerankOptions
from rlx_run.text.chat.truncation import keeping
from rlx_run.text.tokenizer.base import Tokenizer

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
SHORTEST_END = 8192  # characters


class Encoded(NamedTuple):
    ids: list[int]
    length: int  # of the whole text, in tokens; an estimate if `ids` lacks its middle


class Framed(NamedTuple):
    ids: list[int]
    second: int = 0  # where the document's segment begins, if it has one
    truncated: int = 0  # tokens that were cut


class Framer:
    def __init__(
        self, tokenizer: Tokenizer, keys: Metadata, pooling: PoolingConfig, limit: int, most: int
    ) -> None:
        """`keys` are those of the model and its vocabulary. --max-seq may be up to `most`."""
        self._tokenizer, self._pooling, self.limit, self._most = tokenizer, pooling, limit, most
        self._lowercases = keys.value(LOWERCASES, bool, False)
        is_pair, self._has_segments = pooling.kind == "rank", False
        if frame := getattr(tokenizer, "frame", None):
            self._around, self._has_segments = frame(1 + is_pair)
        else:
            self._around = _template(tokenizer, keys) if is_pair else _ends(tokenizer, keys)
        self._room = limit - sum(map(len, self._around))
        if self._room < 1 + is_pair:
            raise RlxError(f"a limit of {limit} tokens leaves no room for a text")

    def for_options(self, options: EmbeddingOptions) -> Callable[[Any, str], Framed]:
        """A function that takes a text or a document, and what to call that in an error."""
        prompt = self._prompt(options.prompt_name)
        if isinstance(options, RerankOptions):
            if options.query is None:
                raise UsageError(Message("rerank needs {query}"))
            query = self._encode(prompt + options.query, "the query")
            return partial(self._pair, query, options)
        return partial(self._text, prompt, options)

    def passages(self, text: str, options: EmbeddingOptions) -> Iterator[tuple[int, int]]:
        """Where the parts of a text begin and end, so that none needs to be cut."""
        prompt = self._prompt(options.prompt_name)
        from rlx_run.text.passages import passages

        return passages(
            text, lambda part: self._encode(prompt + part, "a text").length <= self._room
        )

    def _prompt(self, name: str | None) -> str:
        prompts = dict(self._pooling.prompts)
        if (name := name or self._pooling.default_prompt) and name not in prompts:
            known = f"its prompts are {', '.join(prompts)}" if prompts else "its files name none"
            raise UsageError(
                Message("this model has no prompt {!r:.40} for {prompt_name}; {}", name, known)
            )
        return prompts[name] if name else ""

    def _text(
        self, prompt: str, options: EmbeddingOptions, text: str | list[int], what: str
    ) -> Framed:
        before, after = self._around
        if isinstance(text, str):
            ids, count = self._encode(prompt + text, what)
        else:
            ids = self._encode(prompt, what).ids + self._unframed(text, what)
            count = len(ids)
        if excess := self._excess(count, options, what):
            spared = min(self._encode(prompt, what).length, self._room - 1)
            ids = ids[:spared] + keeping(ids[spared:], str(options.truncate), self._room - spared)
        if not (ids := before + ids + after):
            raise UsageError(f"{what} is empty, and this model adds no token to it")
        return Framed(ids, truncated=excess)

    def _unframed(self, ids: list[int], what: str) -> list[int]:
        """Only the tokens around a text show that its ids are of this model's vocabulary."""
        before, after = self._around
        inner = ids[len(before) : len(ids) - len(after)]
        if not (before or after) or before + inner + after != ids:
            raise UsageError(
                f"{what} is a list of token ids that lack this model's start and end tokens, so "
                "they may mean other words here; send text. In LangChain, pass "
                "check_embedding_ctx_length=False"
            )
        return inner

    def _pair(self, query: Encoded, options: RerankOptions, document: str, what: str) -> Framed:
        """As in Transformers, the longer of the two is cut first."""
        encoded = self._encode(document, what)
        if (most := options.max_tokens_per_doc) and most < encoded.length:
            encoded = Encoded(encoded.ids[:most], most)
        texts = [query.ids, encoded.ids]
        if excess := self._excess(
            query.length + encoded.length, options, f"{what}, with the query,"
        ):
            shorter, part = int(encoded.length < query.length), str(options.truncate)
            texts[shorter] = keeping(texts[shorter], part, self._room // 2)
            rest = self._room - len(texts[shorter])
            texts[1 - shorter] = keeping(texts[1 - shorter], part, rest)
        before, between, after = self._around
        first = before + texts[0] + between
        return Framed(first + texts[1] + after, len(first) * self._has_segments, excess)

    def _encode(self, text: str, what: str) -> Encoded:
        """Of a huge text, only the ends can be kept, and so only they are encoded."""

        def encode(part: str) -> list[int]:
            return self._tokenizer.encode(part.lower() if self._lowercases else part)

        size = SHORTEST_END
        try:
            while 4 * size < len(text):
                ends = encode(text[:size]), encode(text[-size:])
                if min(map(len, ends)) > 2 * self._room + 100:  # far from the tokens at the cuts
                    ids = ends[0] + ends[1]
                    return Encoded(ids, len(ids) * len(text) // (2 * size))
                size *= 4
            ids = encode(text)
            return Encoded(ids, len(ids))
        except RlxError as error:
            raise error.within(what) from None

    def _excess(self, count: int, options: EmbeddingOptions, what: str) -> int:
        if (excess := max(0, count - self._room)) and not options.truncate:
            message = Message(
                "{} has {} tokens, but this model takes {}; split it, or pass {truncate}",
                what,
                self.limit + excess,
                self.limit,
            )
            if self.limit < self._most:
                message = Message("{}, or raise {max_seq}, up to {}", message, self._most)
            raise PromptTooLongError(message)
        return excess


def _ends(tokenizer: Tokenizer, keys: Metadata) -> list[list[int]]:
    """Of a decoder."""
    end = tokenizer.eos_id if keys.value("tokenizer.ggml.add_eos_token", bool, False) else None
    end = tokenizer.control_ids.get(keys.value(USUAL_ENDING, str, ""), end)
    usual = np.array([] if end is None else [end], np.int32)
    return [tokenizer.with_bos([]), keys.value(ENDING_KEY, np.ndarray, usual).tolist()]


def _template(tokenizer: Tokenizer, keys: Metadata) -> list[list[int]]:
    separator = keys.optional("tokenizer.ggml.seperator_token_id", int)
    if separator is not None and RERANK_TEMPLATE not in keys:  # as an encoder has
        return [tokenizer.with_bos([]), [separator], [separator]]
    match = re.fullmatch(
        r"(.*?)\{query\}(.*?)\{document\}(.*)", keys.value(RERANK_TEMPLATE, str), re.S
    )
    if not match:
        raise RlxError(f"{keys.source}: {RERANK_TEMPLATE} needs {{query}} and then {{document}}")
    before, *rest = (tokenizer.encode(part, special=True) for part in match.groups())
    return [tokenizer.with_bos(before), *rest]
