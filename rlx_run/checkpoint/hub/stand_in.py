"""A stand-in for a model on the hub: its small files, and the headers of its weights.

The weights themselves are holes in sparse files, so the usual readers can open it.
"""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from rlx_run.checkpoint.detect import format_of
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.mapped import TruncatedError, first_bytes
from rlx_run.errors import Message, RlxError, log

TIMEOUT_S = 30
HEADER_SIZES = (1 << 17, 1 << 20, 1 << 23, 1 << 24, 1 << 26)  # tried in turn
PROBE_BYTES = 1 << 22


def check_stand_in(
    repo: str, urls: Mapping[str, str], small: Mapping[str, Path], check: Callable[[Path], None]
) -> None:
    """`check` gets the folder. The weights and the small files are given by their names in it."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary, _without_warnings():
        folder = Path(temporary)
        is_sparse = _makes_holes(folder)
        for name in (*urls, *small):
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise RlxError(f"{repo} lists the file {name!r:.80}, which is outside it")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, file in small.items():
            shutil.copyfile(file, folder / name)
        try:
            with suppress(TruncatedError):  # without holes, the check ends at the first tensor
                for name, url in urls.items():
                    size = _fetch_header(url, folder / name)
                    if size and is_sparse:
                        os.truncate(folder / name, size)
                check(folder)
        except RlxError as error:
            message = Message(
                "{}. The weights were not downloaded", _renamed(error, temporary, repo)
            )
            raise type(error)(message) from None


def _renamed(what: object, folder: str, repo: str) -> object:
    """An error or a part of one, with the repository in place of the stand-in's folder."""
    if isinstance(what, RlxError):
        return _renamed(what.args[0], folder, repo)
    if isinstance(what, Message):
        return Message(what.template, *(_renamed(one, folder, repo) for one in what.figures))
    return str(what).replace(folder, repo) if folder in str(what) else what


def _fetch_header(url: str, file: Path) -> int | None:
    """Returns the size of the whole file, if the hub tells it."""
    start = 0
    for stop in HEADER_SIZES:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers |= build_hf_headers()
        with hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_S) as reply:
            hub.hf_raise_for_status(reply)
            data = next(reply.iter_bytes(stop), b"")
        is_range = reply.status_code == 206  # a mirror may send the file from its start
        with file.open("ab") as stream:
            stream.write(data if is_range else data[start:])
            start = stream.tell()
        if start < stop or _has_header(file):
            size = reply.headers.get("Content-Range" if is_range else "Content-Length", "")
            return int(size) if (size := size.rpartition("/")[2]).isdecimal() else None
    raise TruncatedError


def _has_header(file: Path) -> bool:
    if (kind := format_of(file)) == "safetensors":
        return 8 + int.from_bytes(first_bytes(file)[:8], "little") <= file.stat().st_size
    try:
        if kind == "gguf":
            read_gguf(file)
    except RlxError as error:  # such as for a later part, which is not there yet
        return not isinstance(error, TruncatedError)
    return True


def _makes_holes(folder: Path) -> bool:
    """Some file systems would write all the zeros."""
    (probe := folder / ".probe").touch()
    os.truncate(probe, PROBE_BYTES)
    return getattr(probe.stat(), "st_blocks", None) == 0


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Loading the real files gives them, with the right paths."""
    thread = threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_anothers)
    try:
        yield
    finally:
        log.removeFilter(is_anothers)
