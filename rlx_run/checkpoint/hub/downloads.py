"""The models in the Hugging Face cache: listing them, and deleting them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo

from rlx_run.checkpoint.detect import HUB_NAME, names_a_model, weights_in
from rlx_run.checkpoint.hf.safetensors import INDEX, shards_of
from rlx_run.checkpoint.hub.fetch import NOT_CACHED, files_by_name
from rlx_run.checkpoint.hub.files import choose_files
from rlx_run.errors import RlxError
from rlx_run.files import accessing, expanded
from rlx_run.options.base import did_you_mean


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
            files = files_by_name(revision).keys() & _listing(repo, revision)
            singles = [n for n in files if n.lower().endswith(".gguf") or _is_llama2c(n, files)]
            for selector in (None, *sorted(filter(names_a_model, singles))):
                chosen = _chosen(repo, revision, selector)
                if chosen and (selector or chosen[0].file_name.endswith(".safetensors")):
                    path = chosen[0].file_path if selector else revision.snapshot_path
                    yield Download(f"{name}:{selector}" if selector else name, _size(chosen), path)


def size_on_disk(cache: HFCacheInfo, name: str) -> int:
    """Of the weights that a name stands for, or 0 if they are absent. It downloads nothing."""
    with suppress(RlxError, OSError, ValueError):
        if (path := expanded(name)).is_dir():
            weights = weights_in(path, None)
            shards = shards_of(weights) if weights.name == INDEX else [weights]
            return sum(file.stat().st_size for file in shards)
        if path.exists():
            return path.stat().st_size
        if (match := HUB_NAME.fullmatch(name)) and (found := _find(cache, match[1], match[2])):
            return _size(_chosen(*found, match[3]))
    return 0


class Removal:
    """Of one revision's downloads. With `is_one_model`, only of those that the name would run."""

    def __init__(self, name: str, is_one_model: bool) -> None:
        cache, match = scan_cache(), HUB_NAME.fullmatch(name)
        if not (match and (found := _find(cache, match[1], match[2]))):
            raise _not_downloaded(name, cache)
        repo, revision = found
        files = _chosen(repo, revision, match[3])
        if not (is_one_model or match[3]):
            # Beside safetensors, which `list` shows under this name, a GGUF is another model.
            kept = ".gguf" if files and files[0].file_name.endswith(".safetensors") else None
            files = [file for file in revision.files if file.file_path.suffix.lower() != kept]
        tree = _tree(repo, revision)
        files = [file for file in files if _is_download(file, repo, revision, tree)]
        if not files and revision.files:
            raise _not_downloaded(name, cache)
        # Of a link that leads out of the cache, only the link is ours to delete.
        blobs = repo.repo_path / "blobs"
        links = {f for f in files if f.blob_path != f.file_path and f.blob_path.parent != blobs}
        plan = cache.delete_files(*set(files) - links)
        self._plan = replace(plan, files=plan.files | {link.file_path for link in links})
        self._repo, self._revision = found
        self.bytes = plan.expected_freed_size

    def execute(self) -> None:
        with accessing("a downloaded file", "delete"):
            self._plan.execute()  # which only logs most failures
            if left := next(filter(os.path.lexists, self._plan.blobs), None):
                raise RlxError(f"cannot delete {left}; check its permissions")
            self._tidy()

    def _tidy(self) -> None:
        """Forgets a revision that has no file left, and a repository that has no revision."""
        root, commit = self._repo.repo_path, self._revision.commit_hash
        _prune(self._revision.snapshot_path)
        if self._revision.snapshot_path.exists():
            return
        records = [root / "refs" / ref for ref in self._revision.refs]
        records += [root / "trees" / f"{commit}.json", *root.glob(f".no_exist/{commit}/**/*")]
        if is_last := len(self._repo.revisions) == 1:
            records += root.glob("blobs/*.incomplete")
        for record in filter(Path.is_file, records):
            record.unlink()
        if is_last:
            _prune(root)


def _is_download(
    file: CachedFileInfo, repo: CachedRepoInfo, revision: CachedRevisionInfo, tree: dict[str, int]
) -> bool:
    """A download links to a blob or, where there are no links, is as the hub lists it."""
    if not file.file_path.parent.resolve().is_relative_to(repo.repo_path.resolve()):
        return False
    name = file.file_path.relative_to(revision.snapshot_path).as_posix()
    return file.blob_path.parent == repo.repo_path / "blobs" or tree.get(name) == file.size_on_disk


def _prune(folder: Path) -> None:
    for path, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):  # which is what a folder that is not empty gives
            Path(path).rmdir()


def _not_downloaded(name: str, cache: HFCacheInfo) -> RlxError:
    names = [download.name for download in downloads(cache)]
    if os.path.exists(name) or name in names:  # noqa: PTH110 - never raises
        return RlxError(f"{name} is your own file, and `remove` deletes only downloads")
    hint = did_you_mean(name, names) or "; `rlx-run list` shows what is"
    return RlxError(f"{name} is not downloaded{hint}")


def scan_cache() -> HFCacheInfo:
    try:
        with accessing("the Hugging Face cache"):
            return hub.scan_cache_dir()
    except hub.CacheNotFound:
        return HFCacheInfo(0, frozenset(), frozenset(), [])


def _repos(cache: HFCacheInfo) -> list[CachedRepoInfo]:
    return [repo for repo in cache.repos if repo.repo_type == "model"]


def _find(
    cache: HFCacheInfo, repo_id: str, tag: str | None
) -> tuple[CachedRepoInfo, CachedRevisionInfo] | None:
    for repo in _repos(cache):
        for revision in repo.revisions if repo.repo_id == repo_id else ():
            if (tag or "main") in (revision.commit_hash, *revision.refs):
                return repo, revision
    return None


def _tree(repo: CachedRepoInfo, revision: CachedRevisionInfo) -> dict[str, int]:
    """The size of each file on the hub. It is empty if the cache has no record of them."""
    with suppress(*NOT_CACHED):
        files = hub.get_cached_repo_tree(repo.repo_id, revision=revision.commit_hash)
        return {file.path: file.size for file in files}
    return {}


def _listing(repo: CachedRepoInfo, revision: CachedRevisionInfo) -> Iterable[str]:
    return _tree(repo, revision) or files_by_name(revision)


def _is_llama2c(name: str, files: Iterable[str]) -> bool:
    return name.endswith(".bin") and "config.json" not in files  # or else it is PyTorch's


def _chosen(
    repo: CachedRepoInfo, revision: CachedRevisionInfo, selector: str | None
) -> list[CachedFileInfo]:
    """Chosen among the hub's files, because what a name means does not depend on the cache."""
    files, listing = files_by_name(revision), _listing(repo, revision)
    with suppress(RlxError):
        names = choose_files("", listing, selector, revision.snapshot_path.joinpath, files.get)
        return [files[name] for name in names if name in files and names[0] in files]
    return []


def _size(files: Iterable[CachedFileInfo]) -> int:
    return sum(file.size_on_disk for file in files)
