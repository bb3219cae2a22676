"""Fetches `owner/name[@revision][:TYPE or file]` from the Hugging Face hub, once."""

import glob
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from rlx_run.checkpoint import hf_pooling, peft
from rlx_run.checkpoint.detect import names_a_model
from rlx_run.checkpoint.gguf_reader import PART_NAME
from rlx_run.checkpoint.hf_settings import OLDER_FILES, SETTINGS_FILES
from rlx_run.checkpoint.hf_tokenizer import TOKENIZER_FILES
from rlx_run.checkpoint.safetensors_reader import INDEX
from rlx_run.errors import HubUnreachableError, RlxError, log
from rlx_run.progress import Progress

# Among several GGUFs, with no :TYPE given, the first of these that the repository has.
DEFAULT_TYPES = ("Q4_K_M", "Q4_0", "Q8_0", "Q1_0", "Q2_0", "PQ2_0", "PTQ1_0", "BF16", "F16")
TIMEOUT_S = 30
SIDE_FILES = ("config.json", INDEX, *TOKENIZER_FILES, *SETTINGS_FILES)
SIDE_FILES += (*hf_pooling.FILES, hf_pooling.USUAL_POOLING_FILE)


class NoChoiceError(RlxError):
    """No file of a listing answers the request."""


NOT_CACHED = (
    errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, errors.HFValidationError,
    errors.CacheNotFound, NoChoiceError, OSError,
)  # fmt: skip


def fetch(repo: str, revision: str | None, selector: str | None, progress: Progress) -> Path:
    """The local GGUF, or folder of safetensors. The network is used only for what is absent."""
    wanted = selector
    with suppress(*NOT_CACHED):
        listing = [file.path for file in hub.get_cached_repo_tree(repo, revision=revision)]
        files = choose_files(repo, listing, selector)
        wanted = files[0]
        return _entry_point(_snapshot(repo, revision, files, local_files_only=True), files)
    # Other clients fill the cache file by file, and leave no word of what else the hub has.
    commit, found = _among_cached_files(repo, revision, wanted) or (revision, None)
    if found and found.name == selector and not PART_NAME.fullmatch(found.name):
        return found
    try:
        return _download(repo, commit, selector, progress)
    except RlxError as error:
        if not found:
            raise
        log.warning("using %s, though the cache may lack files of it: %s", found, error)
        return found


def _download(repo: str, revision: str | None, selector: str | None, progress: Progress) -> Path:
    try:
        if constants.HF_HUB_OFFLINE:
            raise RlxError(
                f"{repo} is not in the cache whole, and HF_HUB_OFFLINE forbids downloading it"
            )
        listing = hub.model_info(repo, revision=revision, timeout=TIMEOUT_S).siblings or []
        files = choose_files(repo, (file.rfilename for file in listing), selector)
        log.info("downloading from %s: %s", repo, ", ".join(files))
        folder = _snapshot(repo, revision, files, tqdm_class=_progress_bar(progress))
        return _entry_point(folder, files)
    except errors.GatedRepoError:
        raise RlxError(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise RlxError(f"{repo} has no revision {revision}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise _not_found(repo, "it has no such model, or the model is private") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status < 500 and status not in (408, 429):
            raise _not_found(repo, f"it answered HTTP {status}") from None
        raise _unreachable(repo, f"HTTP {status}") from None
    except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:  # type: ignore[attr-defined]
        raise _unreachable(repo, str(error)) from None
    except OSError as error:
        raise RlxError(f"cannot download {repo}: {error}") from None
    except RuntimeError as error:  # all that Xet, the hub's own transport, raises
        if re.search(r"\(os error (13|28|30|122)\)", str(error)):  # a disk that takes no more
            raise RlxError(f"cannot download {repo}: {error}") from None
        raise _unreachable(repo, f"the download failed: {error}") from None


def choose_files(repo: str, listing: Iterable[str], selector: str | None) -> list[str]:
    """The files that are needed, the weights first."""
    names = sorted(listing)
    shards = [name for name in names if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name)]
    older = () if TOKENIZER_FILES[1] in names else OLDER_FILES
    side = [name for name in (*SIDE_FILES, *older) if name in names]
    if shards and selector in (None, *shards):
        return shards + side
    if peft.WEIGHTS in names and peft.CONFIG in names and selector in (None, peft.WEIGHTS):
        return [peft.WEIGHTS, peft.CONFIG]
    if selector in names and selector.endswith(".bin"):  # llama2.c, unless it proves a pickle
        folder = re.escape(selector.removesuffix(PurePosixPath(selector).name))
        return [selector, *(n for n in names if re.fullmatch(rf"{folder}tok(enizer|\d+)\.bin", n))]
    ggufs = [name for name in names if name.lower().endswith(".gguf") and names_a_model(name)]
    if selector is None or not PART_NAME.fullmatch(selector):  # parts beside the whole are its copy
        present = set(map(_base_name, ggufs))
        ggufs = [name for name in ggufs if _whole_of(name) not in present]
    if selector not in ggufs and "mtp" not in (selector or "").lower():
        # These add a draft block, whose type ends their names.
        ggufs = [name for name in ggufs if not re.search(r"\d-mtp\b", name, re.I)] or ggufs
    for wanted in [selector] if selector else DEFAULT_TYPES:
        pattern = rf"(.*[-./])?{re.escape(wanted)}(-00001-of-\d+)?(\.gguf)?"
        if matches := [name for name in ggufs if re.fullmatch(pattern, name, re.I)]:
            ggufs = matches
            break
    if len(ggufs) == 1 and (matches or not selector):
        if part := PART_NAME.fullmatch(ggufs[0]):
            return [f"{part['stem']}-{n + 1:05}{part['rest']}" for n in range(int(part["count"]))]
        return ggufs
    if not ggufs:
        raise NoChoiceError(
            f"{repo} has no GGUF for :{selector}; leave that out, and use --quantize"
            if shards
            else f"{repo} has no GGUF or safetensors weights"
        )
    offered = ", ".join(PurePosixPath(name).name for name in ggufs)
    raise NoChoiceError(f"choose one file of {repo}, by adding :TYPE or :FILE from: {offered}")


def _base_name(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _whole_of(name: str) -> str | None:
    part = PART_NAME.fullmatch(_base_name(name))
    return f"{part['stem']}.gguf" if part else None


def _among_cached_files(
    repo: str, revision: str | None, selector: str | None
) -> tuple[str, Path] | None:
    """With its commit, so that completing it does not fetch a newer model."""
    with suppress(*NOT_CACHED):
        cached = hub.scan_cache_dir().repos
        for snapshot in (s for one in cached if one.repo_id == repo for s in one.revisions):
            if (revision or "main") in (snapshot.commit_hash, *snapshot.refs):
                files = choose_files(repo, files_by_name(snapshot), selector)
                return snapshot.commit_hash, _entry_point(snapshot.snapshot_path, files)
    return None


def files_by_name(revision: hub.CachedRevisionInfo) -> dict[str, hub.CachedFileInfo]:
    folder = revision.snapshot_path
    return {file.file_path.relative_to(folder).as_posix(): file for file in revision.files}


def _snapshot(repo: str, revision: str | None, files: list[str], **settings: Any) -> Path:
    patterns = [glob.escape(name) for name in files]
    return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns, **settings))


def _entry_point(folder: Path, files: list[str]) -> Path:
    return folder if files[0].endswith(".safetensors") else folder / files[0]


def _progress_bar(progress: Progress) -> type:
    """A tqdm class that draws nothing, and passes on the count of bytes."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **settings: Any) -> None:
            settings.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **settings)

        def display(self, *args: Any, **settings: Any) -> None:
            if self.unit == "B" and self.total and self.n:
                progress("Downloading", int(min(self.n, self.total)), int(self.total))

    return Bar


def _not_found(repo: str, why: str) -> RlxError:
    return RlxError(f"{repo} is no local file, and the hub does not offer it: {why}")


def _unreachable(repo: str, why: str) -> RlxError:
    return HubUnreachableError(f"could not reach the hub for {repo} ({why}); try again")
