"""A model that a server can load, described without reading its weights."""

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from rlx_run.backends.budget import BASE_BYTES, LEAST_CONTEXT, working_bytes
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.checkpoint.locate import locate, without_downloads
from rlx_run.errors import RlxError
from rlx_run.families import FAMILIES
from rlx_run.options.generation import Use
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress, silent
from rlx_run.runner.source import ModelSource
from rlx_run.server.models.flags import Setup
from rlx_run.text.chat.infill import markers_of
from rlx_run.text.tools.harmony import TO_ITSELF


class Card(NamedTuple):
    use: Use
    architecture: str
    format: str
    weight_type: str  # of most of the weights
    parameters: int
    context: int
    width: int
    chat_template: str
    can_reason: bool
    can_infill: bool
    file_bytes: int
    loaded_bytes: int  # with no sequence
    least_bytes: int  # with which it can run, if it leaves in its file all that can stay there
    has_encoder: bool  # for pictures, among the files that are here
    modified_at: float
    digest: str  # of its operations and its files, and not of all their bytes


class Entry(NamedTuple):
    name: str
    options: ModelOptions
    defaults: Mapping[str, Any]  # for the fields that a request omits
    card: Card
    unused: tuple[str, ...] = ()  # what its alias sets, and a server does not take

    @property
    def key(self) -> Hashable:
        """Entries that have the same one share the loaded model."""
        return self.options, self.card.modified_at

    @property
    def has_template(self) -> bool:
        return bool(self.card.chat_template or self.defaults.get("chat_template"))

    @property
    def sees(self) -> bool:
        return self.card.has_encoder and self.options.device != ("gpu",)

    def open(self) -> ModelSource:
        with without_downloads():
            source = open_source(self.options)
        source.name = self.name
        return source


def open_source(options: ModelOptions, progress: Progress = silent) -> ModelSource:
    return FAMILIES["run"].builder(**vars(options)).progress(progress).open_source()


def entry_for(name: str, setup: Setup) -> Entry:
    options, defaults, unused = setup
    path = locate(options.required_weights()).absolute()
    options = replace(options, weights=str(path))
    return Entry(name, options, defaults, _card(options, path.stat().st_mtime), unused)


@lru_cache(1024)
def _card(options: ModelOptions, modified_at: float) -> Card:
    source = open_source(options)
    config, tokenizer, types = source.config, source.tokenizer, Counter[str]()
    for tensor in source.tensors.values():
        types[tensor.type.name] += tensor.rows * tensor.shape[-1]
    context = options.max_seq or config.context_length
    beside = working_bytes(source.program, context, options)
    if options.draft_weights and options.speculate and not source.draft_file:
        small = ModelOptions(weights=options.draft_weights)
        beside += ModelSource(small).packed_bytes(small)
    sequence = CacheGroups.of(source.program, options.prefill_chunk).bytes_for(
        min(context, LEAST_CONTEXT)
    )
    template = tokenizer.chat_template or ""
    return Card(
        use=source.use,
        architecture=config.arch,
        format=source.checkpoint.format,
        weight_type=types.most_common(1)[0][0],
        parameters=types.total(),
        context=context,
        width=config.vector_size,
        chat_template=template,
        can_reason=any(tag in template for tag in (*tokenizer.reasoning_tags, TO_ITSELF)),
        can_infill=markers_of(tokenizer) is not None,
        file_bytes=sum(tensor.nbytes for tensor in source.tensors.values()),
        loaded_bytes=source.packed_bytes(options) + beside,
        least_bytes=BASE_BYTES
        + source.packed_bytes(options, with_mappable=False)
        + beside
        + sequence,
        has_encoder=_has_encoder(source),
        modified_at=modified_at,
        digest=source.identity,
    )


def _has_encoder(source: ModelSource) -> bool:
    """A faulty encoder does not keep a model from text. A request with a picture is told why."""
    with suppress(RlxError), without_downloads():
        return source.image_encoder.find() is not None
    return False
