"""Loads a model's image encoder when the first picture arrives."""

import threading

from rlx_run.backends.threads import ThreadPool
from rlx_run.engine.engine import Engine
from rlx_run.errors import Message, RlxError
from rlx_run.model.vision.layout import Layout
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.text.chat.prompt import Prompt


class Seeing:
    def __init__(self, options: ModelOptions, progress: Progress) -> None:
        self._options, self._progress, self._lock = options, progress, threading.Lock()

    def layout_of(self, prompt: Prompt, engine: Engine, salt: str) -> Layout:
        from rlx_run.backends.cpu.image_encoder import CpuImageEncoder

        if engine.backend.name.startswith("gpu"):
            raise RlxError(Message("pictures run only on the CPU; set {device} to cpu"))
        encodings = [engine.pictures.encoding_of(one, salt) for one in prompt.pictures]
        with self._lock:
            if not engine.pictures.is_loaded:
                pool = engine.backend.pool or ThreadPool(self._options.threads)
                encoder = prompt.pictures[0].encoder
                loaded = CpuImageEncoder(encoder, self._options.packed, pool, self._progress)
                engine.pictures.encode = loaded.encode
        return Layout(prompt.ids, prompt.pictures, encodings)
