"""Writes any checkpoint as a GGUF."""

from pathlib import Path

from rlx_run.checkpoint.gguf.writer import write_gguf
from rlx_run.checkpoint.requantize import FILE_TYPES
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.files import accessing, check_not_an_input
from rlx_run.options.loading import WeightTypeOptions
from rlx_run.progress import Progress
from rlx_run.runner.source import ModelSource


def convert(options: WeightTypeOptions, output: Path, overwrite: bool, progress: Progress) -> None:
    with accessing(output, "write"):
        if output.is_dir():
            raise RlxError(Message("{} is a folder; give {output} the name of a file", output))
        if output.exists() and not (overwrite and output.is_file()):
            raise RlxError(
                Message("{} exists already; choose another name, or pass {overwrite}", output)
            )
    if output.suffix.lower() == ".safetensors":
        raise UsageError(
            Message("convert writes only GGUF; give {output} a name that ends in .gguf")
        )
    source = ModelSource(options, progress)
    _ = source.program  # refuses a model that would not run
    if len(source.tokenizer) == 0:
        log.warning(
            Message("these weights have no tokenizer, so the GGUF will have none; see {tokenizer}")
        )
    check_not_an_input(output, "output")
    checkpoint = source.checkpoint
    metadata = {k: v for k, v in checkpoint.metadata.items() if not k.startswith("tokenizer.")}
    metadata |= {
        k: v
        for k, v in source.vocabulary.items()
        if k.startswith(("tokenizer.", "general.sampling."))
    }
    if as_gguf := getattr(source.tokenizer, "as_gguf", None):
        metadata = as_gguf(source.config.vocab_size) | metadata
    if options.quantize:
        metadata["general.file_type"] = FILE_TYPES[options.quantize]
        metadata["general.quantization_version"] = 2
    tensors = source.tensors
    if (block := checkpoint.read_draft_block()).tensors:
        metadata, tensors = metadata | block.keys, tensors | source.prepared(block.tensors)
    write_gguf(output, metadata, list(tensors.values()), progress)
