"""What the readers are told of an architecture. They know none of them by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.hf.config import HfModel, UnknownHfModel
from rlx_run.files import read_json_object


@dataclass(frozen=True, kw_only=True)
class FileRules:
    hf_models: Mapping[str, type[HfModel]]  # by the `model_type` of a config.json
    # Completes the header of a GGUF from its tensors' shapes, where some writers leave things out.
    mend_gguf: Callable[[Metadata, dict[str, tuple[int, ...]]], None] | None = None
    # What its GGUF vocabularies mean and do not say, as `rlx.usual.` keys of vocabulary.py.
    usual_vocabulary: Mapping[str, Any] = field(default_factory=dict)

    @property
    def hf_model(self) -> type[HfModel]:
        """For files that have no config.json, as an adapter's. All types name tensors alike."""
        return next(iter(self.hf_models.values()))


Table = Mapping[str, FileRules]  # by the architecture's name in GGUF


def read_hf_config(path: Path, table: Table) -> HfModel:
    """Beside a vision model, the language model's settings are in a section of their own."""
    config = Metadata(path, read_json_object(path))
    model_type = config.value("model_type", str)
    outer = {key: config[key] for key in ("model_type", "tie_word_embeddings") if key in config}
    for name, rules in table.items():
        if kind := rules.hf_models.get(model_type):
            settings = Metadata(
                path, kind.DEFAULTS | config | config.section("text_config") | outer
            )
            if kind.reads(settings):
                return kind(name, settings)
    return UnknownHfModel(model_type, config)


def open_gguf(path: Path, table: Table) -> Checkpoint:
    checkpoint = read_gguf(path)
    metadata = checkpoint.metadata
    if (rules := table.get(str(metadata.get("general.architecture")))) is None:
        return checkpoint
    if rules.mend_gguf:
        rules.mend_gguf(metadata, checkpoint.shapes())
    vocabulary = Metadata(metadata.source, {**rules.usual_vocabulary, **metadata})
    return replace(checkpoint, read_vocabulary=lambda: vocabulary)
