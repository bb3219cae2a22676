"""Finds a model's image encoder, in its own folder or in an mmproj file."""

from typing import TYPE_CHECKING

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.locate import locate, locate_mmproj
from rlx_run.errors import Message, UsageError
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.native import standard_floats
from rlx_run.options.loading import SourceOptions
from rlx_run.progress import Progress

if TYPE_CHECKING:
    from rlx_run.model.vision.base import ImageEncoder


class EncoderSource:
    def __init__(
        self,
        name: str,
        options: SourceOptions,
        checkpoint: Checkpoint,
        config: LlamaBaseConfig,
        progress: Progress,
    ) -> None:
        self._name, self._options, self._progress = name, options, progress
        self._checkpoint, self._config = checkpoint, config
        self._found: ImageEncoder | None = None

    def find(self) -> "ImageEncoder | None":
        """Checks its tensors, and reads no matrix. While there is none, each call looks again."""
        self._found = self._found or self._read()
        return self._found

    def require(self) -> "ImageEncoder":
        if encoder := self.find():
            return encoder
        problem = "{} cannot see pictures, since it has no image encoder that is supported"
        if self._checkpoint.format == "gguf":
            problem += "; if it has one in a file of its own, name that with {mmproj}"
        raise UsageError(Message(problem, self._name))

    @standard_floats()
    def _read(self) -> "ImageEncoder | None":
        from rlx_run.model.vision import encoders

        options, checkpoint, config = self._options, self._checkpoint, self._config
        quantizes = getattr(options, "quantize", None) not in (None, "F16", "BF16")
        if name := getattr(options, "mmproj", None):
            return encoders.read_mmproj(locate(name, self._progress), config, quantizes)
        if config.pooling or not encoders.may_have_encoder(config):
            return None
        if checkpoint.format == "safetensors":
            return encoders.read_folders_encoder(checkpoint, config, quantizes)
        path = locate_mmproj(options.required_weights(), checkpoint.path, self._progress)
        return encoders.read_mmproj(path, config, quantizes) if path else None
