"""The models in the Hugging Face cache: listing them, and deleting them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo

from rlx_run.checkpoint.detect import names_a_model, weights_in
from rlx_run.checkpoint.hub import NoChoiceError, choose_files, files_by_name
from rlx_run.checkpoint.locate import HUB_NAME
from rlx_run.errors import RlxError
from rlx_run.files import accessing, expanded
from rlx_run.options import did_you_mean


class Download(NamedTuple):
    name: str  # as --weights takes it
    bytes: int
    path: Path


def downloads(cache: HFCacheInfo) -> Iterator[Download]:
    """One for each set of safetensors, and one for each GGUF or llama2.c file."""
    for repo in sorted(_repos(cache), key=lambda repo: repo.repo_id.lower()):
        for revision in sorted(repo.revisions, key=lambda revision: revision.commit_hash):
            tag = min(revision.refs, default=revision.commit_hash)
            name = repo.repo_id + ("" if "main" in revision.refs else f"@{tag}")
            files = files_by_name(revision)
            singles = [n for n in files if n.lower().endswith(".gguf") or _is_llama2c(n, files)]
            for selector in (None, *sorted(filter(names_a_model, singles))):
                chosen = _chosen(revision, selector)
                if chosen and (selector or chosen[0].file_name.endswith(".safetensors")):
                    path = chosen[0].file_path if selector else revision.snapshot_path
                    yield Download(f"{name}:{selector}" if selector else name, _size(chosen), path)


def size_on_disk(cache: HFCacheInfo, name: str) -> int:
    """Of the weights that a name stands for, or 0 if they are absent. It downloads nothing."""
    with suppress(RlxError, OSError, ValueError):
        if (path := expanded(name)).is_dir():
            weights = weights_in(path, None)
            shards = path.glob("*.safetensors") if "safetensors" in weights.name else [weights]
            return sum(file.stat().st_size for file in shards)
        if path.exists():
            return path.stat().st_size
        if match := HUB_NAME.fullmatch(name):
            revisions = _revisions(cache, match[1], match[2] or "main")
            return _size(file for one in revisions for file in _chosen(one, match[3]))
    return 0


class Removal:
    """Of a whole repository, of one revision, or of the files that a `:TYPE` names."""

    def __init__(self, name: str) -> None:
        cache, match = scan_cache(), HUB_NAME.fullmatch(name)
        revisions = _revisions(cache, match[1], match[2]) if match else []
        selector = match and match[3]
        files = [file for one in revisions for file in _chosen(one, selector)] if selector else []
        if not (files if selector else revisions):
            if os.path.exists(name):  # noqa: PTH110 - never raises
                raise RlxError(f"{name} is your own file, and `remove` deletes only downloads")
            hint = did_you_mean(name, [download.name for download in downloads(cache)])
            raise RlxError(f"{name} is not downloaded{hint or '; `rlx-run list` shows what is'}")
        if selector:
            self._plan = cache.delete_files(*files)
        else:  # a copy of a repository has the same commits, and must stay
            own = frozenset(repo for repo in cache.repos if repo.revisions.intersection(revisions))
            commits = (revision.commit_hash for revision in revisions)
            self._plan = replace(cache, repos=own).delete_revisions(*commits)
        self.bytes = self._plan.expected_freed_size

    def execute(self) -> None:
        with accessing("a downloaded file", "delete"):
            self._plan.execute()  # which only logs most failures
        paths = (*self._plan.repos, *self._plan.snapshots, *self._plan.files)
        if left := next(filter(os.path.lexists, paths), None):
            raise RlxError(f"cannot delete {left}; check its permissions")


def scan_cache() -> HFCacheInfo:
    try:
        with accessing("the Hugging Face cache"):
            return hub.scan_cache_dir()
    except hub.CacheNotFound:
        return HFCacheInfo(0, frozenset(), frozenset(), [])


def _repos(cache: HFCacheInfo) -> list[CachedRepoInfo]:
    return [repo for repo in cache.repos if repo.repo_type == "model"]


def _revisions(cache: HFCacheInfo, repo_id: str, tag: str | None) -> list[CachedRevisionInfo]:
    revisions = (one for repo in _repos(cache) if repo.repo_id == repo_id for one in repo.revisions)
    return [one for one in revisions if tag in (None, one.commit_hash, *one.refs)]


def _is_llama2c(name: str, files: Iterable[str]) -> bool:
    return name.endswith(".bin") and "config.json" not in files  # or else it is PyTorch's


def _chosen(revision: CachedRevisionInfo, selector: str | None) -> list[CachedFileInfo]:
    files = files_by_name(revision)
    with suppress(NoChoiceError):
        return [files[name] for name in choose_files("", files, selector) if name in files]
    return []


def _size(files: Iterable[CachedFileInfo]) -> int:
    return sum(file.size_on_disk for file in files)
