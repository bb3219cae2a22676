"""What `inspect` reports of a model, without reading its weights."""

from dataclasses import asdict
from typing import Any

from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.checkpoint.adapter import Adapter
from rlx_run.checkpoint.locate import without_downloads
from rlx_run.errors import RlxError, log, spelled
from rlx_run.families import commands_for
from rlx_run.options.generation import TemplateOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.source import ModelSource

PHOTO = 4000, 3000


def describe(options: ModelOptions, progress: Progress) -> dict[str, Any]:
    """A model that cannot run is described as far as it can be, with the reason as `problem`."""
    source = ModelSource(options, progress)
    checkpoint = source.checkpoint
    report: dict[str, Any] = {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "architecture": checkpoint.architecture,
        "parameters": None,
        "tensor_types": None,
        "config": None,
        "adapters": [],
        "memory": None,
        "tokenizer": None,
        "images": None,
        "commands": [],
        "problem": None,
    }
    try:
        report["config"] = asdict(source.config)
    except RlxError as error:
        return report | {"problem": spelled(error)}
    report |= _tensors(source)  # a file that is damaged, and not just unsupported, fails here
    try:
        if options.draft_weights and not source.draft_file:
            log.warning("the draft model is left out; inspect it on its own")
        report["tokenizer"] = _tokenizer(source)
        report["adapters"] = list(map(_adapter, source.adapters))
        report["memory"] = _memory(source, options)
    except RlxError as error:
        return report | {"problem": spelled(error)}
    report["images"] = _images(source)
    commands = commands_for(checkpoint.architecture) if source.use == "generate" else [source.use]
    return report | {"commands": commands}


def _tensors(source: ModelSource) -> dict[str, Any]:
    types: dict[str, dict[str, int]] = {}
    for tensor in source.tensors.values():
        totals = types.setdefault(tensor.type.name, {"tensors": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["bytes"] += tensor.nbytes
    parameters = sum(tensor.rows * tensor.shape[-1] for tensor in source.tensors.values())
    return {"parameters": parameters, "tensor_types": types}


def _tokenizer(source: ModelSource) -> dict[str, Any]:
    tokenizer = source.tokenizer
    return {
        "tokens": len(tokenizer),
        "bos_id": tokenizer.bos_id if tokenizer.adds_bos else None,
        "end_ids": sorted(tokenizer.end_ids),
        "chat_template": bool(tokenizer.chat_template),
    }


def _images(source: ModelSource) -> dict[str, Any] | None:
    """What a photo costs by default. An encoder that is not downloaded yet stays so."""
    try:
        with without_downloads():
            if not (encoder := source.image_encoder.find()):
                return None
    except RlxError as error:
        return {"problem": spelled(error)}
    plan = encoder.plan(PHOTO, TemplateOptions.image_tokens)
    return {
        "weights_bytes": encoder.weight_bytes,
        "tokens": plan.tokens,
        "multiplications": encoder.multiplications(plan),
    }


def _adapter(adapter: Adapter) -> dict[str, Any]:
    return {
        "path": str(adapter.path),
        "strength": adapter.strength,
        "rank": max((update.b.shape[1] for update in adapter.updates.values()), default=0),
        "matrices": len(adapter.updates),
    }


def _memory(source: ModelSource, options: ModelOptions) -> dict[str, int]:
    context = source.context_limit(options.max_seq)
    groups = CacheGroups.of(source.program, options.prefill_chunk)
    state_bytes = groups.states.entry_bytes
    per_token = (groups.pages.entry_bytes + groups.windows.entry_bytes) // PAGE_TOKENS
    at_full_context = per_token * context
    if groups.windows.tokens:
        at_full_context = groups.bytes_for(context) - state_bytes
    return {
        "weights_bytes": source.packed_bytes(options),
        "state_bytes": state_bytes,
        "kv_bytes_per_token": per_token,
        "context": context,
        "kv_bytes_at_full_context": at_full_context,
    }
