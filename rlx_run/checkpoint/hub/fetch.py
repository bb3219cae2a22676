"""Fetches `owner/name[@revision][:TYPE or file]` from the Hugging Face hub, once."""

import glob
import io
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from rlx_run.checkpoint.gguf.reader import PART_NAME
from rlx_run.checkpoint.hf import peft
from rlx_run.checkpoint.hub.files import NoChoiceError, choose_files
from rlx_run.checkpoint.hub.stand_in import TIMEOUT_S, check_stand_in
from rlx_run.checkpoint.mmproj import choose_mmproj, mmproj_beside
from rlx_run.errors import HubUnreachableError, Message, ModelNotFoundError, RlxError, log
from rlx_run.progress import Progress, silent

Check = Callable[[Path], None] | None
PICTURE_FILES = ("preprocessor_config.json", "processor_config.json")
NOT_CACHED = (
    errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, errors.HFValidationError,
    errors.CacheNotFound, NoChoiceError, OSError,
)  # fmt: skip
# The environment may say "never" with a huge number, which overflows a socket's timeout on Windows.
LONGEST_TIMEOUT_S = (2**31 - 1) // 1000
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT_S)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_TIMEOUT_S)
# The system's numbers for a disk that takes no more.
DISK_ERRORS = "5|19|39|112" if sys.platform == "win32" else "13|28|30|122"


def fetch(
    repo: str,
    revision: str | None,
    selector: str | None,
    progress: Progress = silent,
    check: Check = None,
    may_download: bool = True,
) -> Path:
    """The local GGUF, or folder of safetensors. The network is used only for what is absent."""

    def cached(name: str) -> Path:
        return _snapshot(repo, revision, [name], local_files_only=True) / name

    wanted = selector
    with suppress(*NOT_CACHED):
        listing = [file.path for file in hub.get_cached_repo_tree(repo, revision=revision)]
        files = choose_files(repo, listing, selector, cached, partial(_is_cached, repo, revision))
        wanted = files[0]
        return _entry_point(_snapshot(repo, revision, files, local_files_only=True), files)
    # Other clients fill the cache file by file, and leave no word of what else the hub has.
    commit, found = _among_cached_files(repo, revision, wanted) or (revision, None)
    if found and found.name == selector and not PART_NAME.fullmatch(found.name):
        return found
    if not may_download:
        state = "not downloaded whole" if found else "not downloaded"
        raise ModelNotFoundError(f"{repo} is {state}; the server's owner can `rlx-run pull` it")
    try:
        return _download(repo, commit, selector, progress, check)
    except RlxError as error:
        if not found or not (constants.HF_HUB_OFFLINE or isinstance(error, HubUnreachableError)):
            raise
        if selector and found.is_file():  # its reader notices a missing part
            return found
        raise type(error)(
            Message(
                "{}. The cache may lack files that change the model's output; "
                "to run what it has, name {}",
                error,
                found,
            )
        ) from None


def fetch_mmproj(
    model: Path, repo: str, commit: str, progress: Progress, may_download: bool
) -> Path | None:
    """From the commit that the model is from."""
    listing = []
    with suppress(*NOT_CACHED):
        listing = [file.path for file in hub.get_cached_repo_tree(repo, revision=commit)]
    if not (name := choose_mmproj(model.name, listing, is_own_folder=True)):
        return mmproj_beside(model)
    if not ((may_download and not constants.HF_HUB_OFFLINE) or _is_cached(repo, commit, name)):
        remedy = f"`rlx-run pull {repo} --images` fetches it"
        raise RlxError(f"the image encoder of {repo} is not downloaded; {remedy}")
    return fetch(repo, commit, name, progress, may_download=may_download)


def _download(
    repo: str, revision: str | None, selector: str | None, progress: Progress, check: Check
) -> Path:
    def small_files(*names: str) -> Path:
        """By commit, so that a model that is refused does not become the cache's `main`."""
        return _snapshot(repo, info.sha, list(names), tqdm_class=_progress_bar(silent))

    try:
        if constants.HF_HUB_OFFLINE:
            raise RlxError(
                f"{repo} is not in the cache whole, and HF_HUB_OFFLINE forbids downloading it"
            )
        info = hub.model_info(repo, revision=revision, timeout=TIMEOUT_S)
        has = partial(_is_cached, repo, revision)
        listing = [file.rfilename for file in info.siblings or []]
        files = choose_files(repo, listing, selector, lambda name: small_files(name) / name, has)
        weights = [n for n in files if n.lower().endswith((".gguf", ".safetensors"))] or files[:1]
        is_cached = all(map(has, weights))
        if check and not is_cached and files[0] != peft.WEIGHTS:
            small = [name for name in files if name not in weights]
            folder = small_files(*small) if small else Path()
            check_stand_in(
                repo,
                {name: hub.hf_hub_url(repo, name, revision=info.sha) for name in weights},
                {name: folder / name for name in small},
                lambda stand_in: check(_entry_point(stand_in, files)),
            )
        if files[0].endswith(
            ".safetensors"
        ):  # Only pictures need these, and so a cache may lack them.
            files += [name for name in PICTURE_FILES if name in listing]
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
        if re.search(rf"\(os error ({DISK_ERRORS})\)", str(error)):
            raise RlxError(f"cannot download {repo}: {error}") from None
        raise _unreachable(repo, f"the download failed: {error}") from None


def _is_cached(repo: str, revision: str | None, name: str) -> bool:
    return isinstance(hub.try_to_load_from_cache(repo, name, revision=revision), str)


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
