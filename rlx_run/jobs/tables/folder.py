"""A folder as a table, with a row for each document or picture in it or below it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlx_run import pictures
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.files import MAX_TEXT_BYTES, accessing, decode_text
from rlx_run.jobs.tables.opening import DataFile, opening
from rlx_run.jobs.tables.table import Line, Table
from rlx_run.text.row_template import folded

DOCUMENT_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".pdf")  # which are never a table
SUFFIXES = (".txt", ".text", *DOCUMENT_SUFFIXES)
HIDDEN = re.compile(r"\.|~\$|(thumbs\.db|desktop\.ini)$", re.I)


class Folder(Table):
    """The column `folder`, which names the one that a file is in, is there only if it is wanted."""

    left_out = 1

    def __init__(self, file: DataFile, wanted: Sequence[str]) -> None:
        self._encoding, self._has_folder = file.encoding, "folder" in map(folded, wanted)
        found = _files_in(file.name) if file.is_folder else [Path(file.name).as_posix()]
        self._has_pictures = _wants_pictures(found, [*map(folded, wanted)], file.name)
        content = "image" if self._has_pictures else "text"
        self.columns = ["path", *["folder"] * self._has_folder, content]
        suffixes = pictures.SUFFIXES if self._has_pictures else SUFFIXES
        self._paths, others = list[str](), list[str]()
        for path in found:
            (self._paths if path.lower().endswith(suffixes) else others).append(path)
        if not self._paths and any(path.endswith(".parquet") for path in others):
            raise RlxError(
                f"{file.name} is a folder of Parquet files; name one, or join them first"
            )
        if not self._paths:
            raise RlxError(f"{file.name} has no file that ends in {', '.join(suffixes)}")
        if others:
            more = f" and {len(others) - 1:,} more" if others[1:] else ""
            kinds = "pictures" if self._has_pictures else "text, Markdown and PDF files"
            log.warning("only %s are read; left out: %s%s", kinds, others[0], more)

    def lines(self) -> Iterator[Line]:
        for number, path in enumerate(self._paths, 1):
            text, error = "", None
            try:
                text = path if self._has_pictures else self._text_of(path)
            except RlxError as refusal:
                error = refusal
            folder = [Path(path).absolute().parent.name] if self._has_folder else []
            yield Line(number, [path, *folder, text], error=error)

    def place_of(self, line: Line) -> str:
        return str(line.cells[0])

    def _text_of(self, path: str) -> str:
        if is_pdf(path):
            return _pdf_text(Path(path))
        with opening(DataFile(path, self._encoding)) as stream, accessing(path):
            return decode_text(stream, "the file")


def _wants_pictures(paths: list[str], wanted: list[str], folder: str) -> bool:
    """The template says so, or else the files do."""
    if "image" in wanted or "text" in wanted:
        return "image" in wanted
    has_pictures, has_documents = (
        any(path.lower().endswith(suffixes) for path in paths)
        for suffixes in (pictures.SUFFIXES, SUFFIXES)
    )
    if has_pictures and has_documents:
        problem = "{} has both pictures and documents; put {{image}} or {{text}} in the {template}"
        raise UsageError(Message(problem, folder))
    return has_pictures


def is_pdf(path: str) -> bool:
    return path.lower().endswith(".pdf")


def _files_in(folder: str) -> list[str]:
    """In the same order on every system, and without hidden ones."""

    def refuse(error: OSError) -> None:
        raise RlxError(f"cannot read {error.filename}: {error.strerror}")

    found = list[str]()
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not HIDDEN.match(name))
        found += (path.as_posix() for path in paths if path.is_file())
    return sorted(found)


def _pdf_text(path: Path) -> str:
    """With a blank line between its pages."""
    import pypdfium2

    pages, size = list[str](), 0
    try:
        with accessing(path), path.open("rb") as file, pypdfium2.PdfDocument(file) as document:
            for page in document:
                pages.append(page.get_textpage().get_text_range())
                page.close()
                if (size := size + len(pages[-1])) > MAX_TEXT_BYTES:
                    raise RlxError(f"the PDF has more than {MAX_TEXT_BYTES >> 20} MiB of text")
    except pypdfium2.PdfiumError as error:
        raise RlxError(f"the PDF cannot be read: {error}") from None
    if not "".join(pages).strip():
        raise RlxError("the PDF has no text; it may be a scan")
    # PDFium joins a word that was split between two lines, and puts U+FFFE for its hyphen.
    return "\n\n".join(pages).replace("\r\n", "\n").replace("\ufffe", "-")
