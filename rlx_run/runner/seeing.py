"""Says whether a loaded model can see, and loads its encoder when the first picture arrives."""

import threading

from rlx_run.backends.threads import ThreadPool
from rlx_run.engine.engine import Engine
from rlx_run.errors import Message, RlxError
from rlx_run.model.vision.layout import Layout
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.encoder_source import EncoderSource
from rlx_run.text.chat.prompt import Prompt


class Seeing:
    def __init__(
        self, source: EncoderSource, backend: str, options: ModelOptions, progress: Progress
    ) -> None:
        self._source, self._backend = source, backend
        self._options, self._progress, self._lock = options, progress, threading.Lock()

    def require(self) -> None:
        """Raises an error that says why, if the model cannot take pictures."""
        self._source.require()
        if self._backend.startswith("gpu"):
            raise RlxError(Message("pictures run only on the CPU; set {device} to cpu"))

    @property
    def is_possible(self) -> bool:
        try:
            self.require()
        except RlxError:
            return False
        return True

    def layout_of(self, prompt: Prompt, engine: Engine, salt: str) -> Layout:
        from rlx_run.backends.cpu.image_encoder import CpuImageEncoder

        self.require()
        encodings = [engine.pictures.encoding_of(one, salt) for one in prompt.pictures]
        with self._lock:
            if not engine.pictures.is_loaded:
                options, backend = self._options, engine.backend
                engine.pictures.encode = CpuImageEncoder(
                    self._source.require(),
                    options.packed,
                    backend.budget.spare_bytes,
                    backend.pool or ThreadPool(options.threads),
                    self._progress,
                ).encode
        return Layout(prompt.ids, prompt.pictures, encodings)
