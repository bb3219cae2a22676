"""Encodes the pictures that prompts wait for, a piece in each step, and keeps their vectors."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakValueDictionary

from rlx_run.engine.task import Task
from rlx_run.model.vision.layout import Encoding, Layout, Shown

KEPT_BYTES = 128 << 20


class Pictures:
    encode: Callable[[Encoding], Iterator[None]]  # The runner sets it before the first is needed.

    def __init__(self) -> None:
        self.count = 0  # that have been encoded
        self._known = WeakValueDictionary[bytes, Encoding]()  # those in use too
        self._kept: OrderedDict[Encoding, int] = OrderedDict()  # with their sizes, the oldest first
        self.start_over()

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "encode")

    def start_over(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[Encoding, Iterator[None]] | None = None

    def encoding_of(self, shown: Shown, salt: str) -> Encoding:
        """Any thread may call it. Pixels are decoded here, so that no step waits for that."""
        key = shown.key + salt.encode(errors="surrogatepass")
        with self._lock:
            if known := self._known.get(key):
                if known in self._kept:
                    self._kept.move_to_end(known)
                return known
        made = Encoding(shown.views())
        with self._lock:
            return self._known.setdefault(key, made)

    def advance(self, tasks: Sequence[Task]) -> None:
        """One that has begun is finished first, since the encoder holds only one at a time."""
        waited_for = {task: task.awaited for task in tasks}
        if not (self._running and self._running[0] in waited_for.values()):
            first = next(filter(None, waited_for.values()), None)
            self._running = (first, self.encode(first)) if first else None
        if not (running := self._running):
            return
        encoding, pieces = running
        self._running = None  # which it stays if the piece is interrupted
        try:
            next(pieces)
            self._running = running
        except StopIteration:
            self._keep(encoding)
        except Exception as error:
            for task in (task for task in tasks if waited_for[task] is encoding):
                task.fail(error)

    def finish(self, layout: Layout) -> None:
        """Encodes all that it lacks, at once."""
        while run := layout.first_unready(0):
            self._running = None
            deque(self.encode(run.encoding), maxlen=0)
            self._keep(run.encoding)

    def _keep(self, encoding: Encoding) -> None:
        assert encoding.vectors is not None
        with self._lock:
            self.count += 1
            self._kept[encoding] = encoding.vectors.nbytes
            while sum(self._kept.values()) > KEPT_BYTES:
                self._kept.popitem(last=False)
