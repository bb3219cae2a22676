"""A model as its files describe it. Each part is read, and checked, when it is first asked for."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from rlx_run.backends.base import Backend
from rlx_run.backends.budget import stays_in_file
from rlx_run.backends.choose import load_backend
from rlx_run.backends.resources import UNSHARED, Resources
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.adapter import Adapter, read_adapter
from rlx_run.checkpoint.base import LARGE_TABLE, Addition, Metadata
from rlx_run.checkpoint.embedding_keys import DIMENSIONS
from rlx_run.checkpoint.hf.adapter_files import with_files_of_adapters
from rlx_run.checkpoint.hf.settings import SAMPLING_KEYS
from rlx_run.checkpoint.locate import locate, open_checkpoint
from rlx_run.checkpoint.requantize import requantize
from rlx_run.checkpoint.stacks import with_stacked_experts
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, Option, RlxError, UsageError, log
from rlx_run.model.architectures import ARCHITECTURES, build_program, read_config
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.ops import Op
from rlx_run.model.programs import file_digests, identity_of
from rlx_run.native import standard_floats
from rlx_run.options.generation import USUAL_SAMPLING, EmbeddingOptions, Use
from rlx_run.options.loading import ModelOptions, SourceOptions
from rlx_run.progress import Progress, silent
from rlx_run.runner.encoder_source import EncoderSource
from rlx_run.text.framing import Framer
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tokenizer.loading import ENCODER_KINDS, load_tokenizer

# Embeddings have some spare rows. With more than this share, --tokenizer names the wrong one.
MOST_SPARE_ROWS = 0.1
# For each use: the kind of model, what that does, and what to run it with.
USES = {
    "generate": ("a language model", "write text", "`rlx-run run` or `rlx-run chat`"),
    "embed": ("an embedding model", "embed texts", "`rlx-run embed` or /v1/embeddings"),
    "rerank": ("a reranker", "rank documents", "`rlx-run rerank` or /v1/rerank"),
}


class ModelSource:
    @standard_floats()
    def __init__(
        self,
        options: SourceOptions,
        progress: Progress = silent,
        sampling_by_type: Mapping[str, dict[str, float]] = {},
    ) -> None:
        """`sampling_by_type` has the defaults of families that are known by their weight types."""
        if not isinstance(options.config, str | os.PathLike | LlamaBaseConfig | None):
            raise UsageError(f"config must be a path or a LlamaBaseConfig, not {options.config!r}")
        self._options, self._sampling_by_type, self._progress = options, sampling_by_type, progress
        self.opened_at = time.perf_counter()
        checkpoint = open_checkpoint(options, ARCHITECTURES, progress, check_runnable)
        self._loras = [(locate(name, progress), x) for name, x in getattr(options, "lora", ())]
        in_use = [path for path, strength in self._loras if strength]
        if in_use and (row := ARCHITECTURES.get(checkpoint.architecture)):
            checkpoint = with_files_of_adapters(
                checkpoint, row.hf_model, in_use, options.tokenizer is None
            )
        self.checkpoint = checkpoint
        given = options.required_weights()
        is_local = os.path.exists(given)  # noqa: PTH110 - never raises
        self.name = Path(given).absolute().name if is_local else given

    @cached_property
    def config(self) -> LlamaBaseConfig:
        given, checkpoint = self._options.config, self.checkpoint
        if not isinstance(given, LlamaBaseConfig):
            return read_config(checkpoint)
        if given.arch != checkpoint.architecture:
            raise RlxError(
                f"the config is for {given.arch}; {checkpoint.path} is {checkpoint.architecture}"
            )
        if given.arch not in ARCHITECTURES or not isinstance(
            given, ARCHITECTURES[given.arch].config
        ):
            raise RlxError(
                f"the config lacks the settings of {given.arch}; "
                "start from LlamaBaseConfig.from_gguf_path"
            )
        return given

    @cached_property
    @standard_floats()
    def tensors(self) -> dict[str, Tensor]:
        return self.prepared(self.checkpoint.read_tensors())

    @cached_property
    @standard_floats()
    def program(self) -> list[Op]:
        """With a draft block, if the model has one that is wanted."""
        if block := self.draft_file:
            try:
                return self._program(block)
            except RlxError as error:
                self._program()  # the model's own faults are not the draft's
                raise error.within(Option("draft_weights")) from None
        options, row = self._options, ARCHITECTURES[self.config.arch]
        if (
            row.takes_draft_block
            and self._may_draft
            and not getattr(options, "draft_weights", None)
        ):
            try:
                block = self.checkpoint.read_draft_block()
                if any(
                    name.endswith(".nextn.eh_proj.weight") for name in block.tensors | self.tensors
                ):
                    return self._program(block)
            except RlxError as error:
                program = self._program()
                log.warning(Message("the model runs without its draft block: {}", error))
                return program
        return self._program()

    @cached_property
    def draft_file(self) -> Addition | None:
        """What `draft_weights` names, if that is a draft block and not a whole model."""
        if not (self._may_draft and (name := getattr(self._options, "draft_weights", None))):
            return None
        from rlx_run.runner.draft_file import read_draft_file

        try:
            return read_draft_file(name, self.checkpoint, self.config.num_layers, self._progress)
        except RlxError as error:
            raise error.within(Option("draft_weights")) from None

    def prepared(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        kept = (LARGE_TABLE,) if isinstance(self._options, ModelOptions) else ()
        type_name = getattr(self._options, "quantize", None)
        return requantize(with_stacked_experts(tensors), type_name, kept)

    @property
    def _may_draft(self) -> bool:
        options = self._options
        is_wanted = isinstance(options, ModelOptions) and options.speculate
        return (
            is_wanted
            and self.use == "generate"
            and "reference" not in getattr(options, "device", ())
        )

    def _program(self, block: Addition | None = None) -> list[Op]:
        kv_type = getattr(self._options, "kv_type", ModelOptions.kv_type)
        context = getattr(self._options, "max_seq", None) or self.config.context_length
        checkpoint, tensors = self.checkpoint, self.tensors
        if block:
            metadata = Metadata(checkpoint.metadata.source, checkpoint.metadata | block.keys)
            checkpoint, tensors = (
                replace(checkpoint, metadata=metadata),
                tensors | self.prepared(block.tensors),
            )
        return build_program(
            self.config, checkpoint, tensors, self.adapters, kv_type, context, bool(block)
        )

    @cached_property
    @standard_floats()
    def adapters(self) -> list[Adapter]:
        """Decoding reads all of an adapter for each token, so packing halves its size."""
        kind = blocks.F16 if getattr(self._options, "packed", True) else blocks.F32
        model = ARCHITECTURES[self.config.arch].hf_model
        return [read_adapter(path, x, self.checkpoint, model, kind) for path, x in self._loras]

    @property
    def use(self) -> Use:
        pooling = self.config.pooling
        return "generate" if pooling is None else "rerank" if pooling.kind == "rank" else "embed"

    def require(self, use: Use) -> None:
        require(self.name, self.use, use)

    def width_for(self, options: EmbeddingOptions) -> int:
        """Of its result for one text."""
        self.require(options.USE)
        size = self.config.vector_size if options.USE == "embed" else 1
        usual = min(self.checkpoint.metadata.value(DIMENSIONS, int, size), size)
        if (wanted := getattr(options, "dimensions", None) or usual) > size:
            raise UsageError(
                Message("{dimensions} is {}, but this model's vectors have {}", wanted, size)
            )
        return wanted

    @cached_property
    def framer(self) -> Framer:
        config, metadata = self.config, self.checkpoint.metadata
        assert config.pooling
        limit = getattr(self._options, "max_seq", None) or config.context_length
        most = metadata.value(f"{config.arch}.context_length", int, limit)
        usual = ARCHITECTURES[config.arch].usual_vocabulary
        keys = Metadata(metadata.source, {**usual, **self.vocabulary, **metadata})
        return Framer(self.tokenizer, keys, config.pooling, limit, most)

    @property
    def weight_bytes(self) -> int:
        """Of those that are loaded."""
        matrices = {matrix for op in self.program for matrix in op.matrices}
        return sum(matrix.nbytes for matrix in matrices if not stays_in_file(matrix))

    def packed_bytes(self, options: ModelOptions, with_mappable: bool = True) -> int:
        """The memory that its weights take once they are loaded on the CPU."""
        from rlx_run.backends.cpu.packing import tiled_bytes
        from rlx_run.backends.widening import runnable

        matrices = {matrix for op in self.program for matrix in op.matrices}
        sources = (runnable(matrix, options.packed) for matrix in matrices)
        is_counted = (one for one in sources if with_mappable or not one.mapped)
        return sum(tiled_bytes(one) for one in is_counted if not stays_in_file(one))

    @cached_property
    def vocabulary(self) -> Metadata:
        return self.checkpoint.read_vocabulary()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        kind = self.vocabulary.optional("tokenizer.ggml.model", str)
        if kind in ENCODER_KINDS and self.config.IS_CAUSAL:
            raise RlxError(
                f"{self.vocabulary.source} has a tokenizer of the kind {kind!r}, "
                "which is supported only for encoders"
            )
        tokenizer, rows = load_tokenizer(self.vocabulary), self.config.vocab_size
        is_small = 0 < len(tokenizer) < rows * (1 - MOST_SPARE_ROWS)
        if len(tokenizer) > rows or (is_small and self._options.tokenizer is not None):
            raise RlxError(
                f"the tokenizer has {len(tokenizer):,} tokens, and the model {rows:,}; "
                "they do not belong together"
            )
        tokenizer.image_encoder = self.image_encoder.require
        if max(tokenizer.end_ids, default=0) >= rows:
            raise RlxError(f"the end token {max(tokenizer.end_ids)} is not among {rows:,} tokens")
        return tokenizer

    @cached_property
    def image_encoder(self) -> EncoderSource:
        return EncoderSource(self.name, self._options, self.checkpoint, self.config, self._progress)

    @standard_floats()
    def load(
        self, options: ModelOptions, progress: Progress = silent, shared: Resources = UNSHARED
    ) -> Backend:
        context = options.max_seq or self.config.context_length
        return load_backend(self.program, options, context, progress, shared)

    @cached_property
    @standard_floats()
    def recommended(self) -> dict[str, float]:
        """How its makers say to sample it, or else how such models usually are."""
        keys = self.vocabulary
        stated = {
            name: keys.optional(f"general.sampling.{key}", int if name == "top_k" else float)
            for name, _, key in SAMPLING_KEYS
        }
        weight_type = self.tensors["token_embd.weight"].type.name
        usual = self._sampling_by_type.get(weight_type, USUAL_SAMPLING)
        given = {name: round(value, 6) for name, value in stated.items() if value is not None}
        given = {name: value for name, value in given.items() if value >= 0}  # -1 turns one off
        if given.get("repeat_penalty") == 0:  # and so does 0, of this one
            del given["repeat_penalty"]
        return given if "temperature" in given else usual | given

    @cached_property
    def identity(self) -> str:
        return identity_of(self.program)

    @property
    def certain_identity(self) -> str:
        """For what outlives the process, which may take longer to find."""
        return self.identity + file_digests(self.program)

    def context_limit(self, max_seq: int | None) -> int:
        longest = self.config.longest_context
        if max_seq and max_seq > longest:
            what = "text degrades" if self.use == "generate" else "results may be worse"
            log.warning(
                Message("{max_seq} is past the model's own {} tokens, where {}", longest, what)
            )
        return max_seq or self.config.context_length


def require(name: str, use: Use, wanted: Use) -> None:
    if use != wanted:
        kind, _, remedy = USES[use]
        raise RlxError(f"{name} is {kind}, and cannot {USES[wanted][1]}; use {remedy}")


def check_runnable(stand_in: Path, options: SourceOptions | None = None) -> None:
    """Refuses a model before its download, by doing all that loading does but read a matrix."""
    overrides = {name: getattr(options, name, None) for name in SourceOptions.declarations()}
    source = ModelSource(SourceOptions(**overrides | {"weights": str(stand_in)}))
    if source.checkpoint.metadata.get("general.type") == "adapter":
        return  # only its base model can tell
    _ = source.config, source.tokenizer
    for name, tensor in source.tensors.items():
        if name.startswith("rope_"):  # divisors, for which a stand-in's zeros would be refused
            source.tensors[name] = Tensor.of_floats(name, np.ones(tensor.shape, np.float32))
    _ = source.program
