"""A real server process on loopback, for benchmarks and tests."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
PATIENCE_S = 300
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# On Windows a process then has a hidden console of its own, and Ctrl-C there reaches no other.
OWN_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)


class Answer(NamedTuple):
    status: int
    headers: Message
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)


@dataclass
class Served:
    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def open(self, path: str, body: Any = None, method: str | None = None, **headers: str) -> Any:
        """Returns once the headers have come. Closing the response hangs up."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        named = {"Content-Type": "application/json"} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        try:
            return DIRECT.open(
                urllib.request.Request(self.url + path, data, named, method=method),
                timeout=PATIENCE_S,
            )
        except urllib.error.HTTPError as refusal:
            return refusal

    def call(
        self, path: str, body: Any = None, method: str | None = None, **headers: str
    ) -> Answer:
        with self.open(path, body, method, **headers) as response:
            return Answer(response.status, response.headers, response.read().decode())

    def metrics(self) -> dict[str, float]:
        lines = re.findall(r"^(\w\S*) (\S+)$", self.call("/metrics").text, re.M)
        return {name.removeprefix("rlx_"): float(value) for name, value in lines}


def wait_for(condition: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    return result


@contextmanager
def serving(*flags: object) -> Iterator[Served]:
    with running(sys.executable, "-m", "rlx_run", "serve", *flags) as served:
        yield served


@contextmanager
def running(*command: object) -> Iterator[Served]:
    """Any server that takes --host and --port, once its /health says that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    with (
        # On Windows, a killed server may hold its log for a moment longer.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        (log := Path(folder) / "log").open("wb") as output,
    ):
        words = [*map(str, command), "--host", host, "--port", str(port)]
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, creationflags=OWN_CONSOLE
        )
        served = Served(process, f"http://{host}:{port}", log)

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(log.read_text(errors="replace"))
            with suppress(urllib.error.URLError):
                return served.call("/health").status == 200
            return False

        try:
            wait_for(is_ready)
            yield served
        finally:
            process.kill()
            process.wait()
