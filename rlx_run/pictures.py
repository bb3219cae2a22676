"""Pictures as people have them, each made into the RGB pixels that a viewer would show."""

import base64
import hashlib
import io
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx_run.errors import RlxError
from rlx_run.files import accessing, expanded

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS = 64 << 20, 120_000_000
# Pillow reads many more, some through other programs, and so must not be left to choose.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# Those that cannot be read are pictures too, so that none is passed over, or taken for text.
SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp",
    ".heic", ".heif", ".avif", ".tif", ".tiff",
)  # fmt: skip
DATA_URL = re.compile(r"data:[\w/+.-]*(;[\w=.-]+)*;base64,", re.I)
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF
UPRIGHT_BY = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip


class Picture:
    """Making one decodes only its header. `name` is what errors call it."""

    def __init__(self, source: bytes | Path, name: str) -> None:
        """A file is read again for its pixels, so that many pictures can wait in little memory."""
        self._source, self.name, data = source, name, _bytes_of(source)
        if len(data) > MAX_BYTES:
            raise RlxError(
                f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB for a picture"
            )
        if not data:
            raise RlxError(f"{name} is empty")
        self.digest = hashlib.sha256(data).digest()
        with self._opened(data) as image:
            self._media_type = image.get_format_mimetype()  # type: ignore[attr-defined]
            is_sideways = _orientation(image, b"eXIf" in data) in SIDEWAYS
            self.size = (image.height, image.width) if is_sideways else image.size  # when upright

    @classmethod
    def of(cls, given: Any, name: str) -> "Picture":
        """Text is inline data, and never a path or an address, since it may come from a client."""
        match given:
            case Picture():
                return given
            case bytes() | bytearray():
                return cls(bytes(given), name)
            case os.PathLike():
                path = expanded(given)
                return cls(path if os.path.isfile(path) else _bytes_of(path), str(path))  # noqa: PTH113
            case str():
                return cls(_decoded(given, name), name)
            case _ if hasattr(given, "getexif"):  # one of Pillow's
                with _decoding(name):
                    _as_rgb(given).save(saved := io.BytesIO(), "PNG", compress_level=1)
                return cls(saved.getvalue(), name)
            case io.BytesIO():
                return cls(given.getvalue(), name)
        kinds = "a path, bytes or one of Pillow's images"
        raise RlxError(f"{name} must be {kinds}, not {type(given).__name__}")

    def pixels(self) -> "Image":
        with self._opened(self._data()) as image:
            return _as_rgb(image)

    def data_url(self) -> str:
        return f"data:{self._media_type};base64,{base64.b64encode(self._data()).decode()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Picture({self.digest.hex()})"

    def _data(self) -> bytes:
        if hashlib.sha256(data := _bytes_of(self._source)).digest() != self.digest:
            raise RlxError(f"{self.name} was changed while in use")
        return data

    @contextmanager
    def _opened(self, data: bytes) -> Iterator["Image"]:
        from PIL import Image

        with _decoding(self.name):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes, and of odd metadata
            yield
    except Image.DecompressionBombError:
        raise RlxError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        kinds = "JPEG, PNG, WebP, GIF or BMP"
        raise RlxError(f"{name} is no {kinds} picture; save it as one of those") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise RlxError(f"{name} is a damaged picture: {error}") from None


def is_picture_name(text: str) -> bool:
    return text.strip().lower().endswith(SUFFIXES) or bool(DATA_URL.match(text))


def from_user(given: Any, name: str = "the picture") -> Picture:
    """For our own user, whose text is a path unless it is a data URL."""
    is_path = isinstance(given, str) and not DATA_URL.match(given)
    if is_path and re.match("https?://", given, re.I):
        raise RlxError(f"{given:.80} is not fetched; download it, and name the file")
    return Picture.of(expanded(given) if is_path else given, name)


def _bytes_of(source: bytes | Path) -> bytes:
    if isinstance(source, bytes):
        return source
    with accessing(source), source.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _orientation(image: "Image", may_follow: bool = True) -> Any:
    """As in a viewer, EXIF that cannot be read turns nothing.

    Pillow decodes a whole PNG to see whether EXIF follows its pixels, which is seldom so.
    """
    from PIL.Image import Image

    with suppress(OSError, ValueError, SyntaxError, struct.error):
        return (image.getexif() if may_follow else Image.getexif(image)).get(ORIENTATION)
    return None


def _decoded(text: str, name: str) -> bytes:
    start = DATA_URL.match(text)
    letters = "".join(text[start.end() if start else 0 :].split())
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise RlxError(
            f"{name} must be inline data, in base64 or a data: URL; no address is fetched, and no "
            "path is opened"
        ) from None


def _as_rgb(image: "Image") -> "Image":
    """Upright, in 8 bits, and on white wherever it is transparent."""
    import numpy as np
    from PIL import Image

    image.load()
    if turn := UPRIGHT_BY.get(_orientation(image)):
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I;16"):  # Pillow would clip such grey, where it should scale it.
        grey = np.asarray(image)
        is_clear = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # What is left there describes the file, and no longer these pixels.
    return image
