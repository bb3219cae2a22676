"""Finds the model that a request names. It never downloads one, nor opens a name as a path."""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress

from rlx_run.checkpoint.detect import HUB_NAME
from rlx_run.checkpoint.locate import without_downloads
from rlx_run.errors import ModelNotFoundError, RlxError, UsageError
from rlx_run.options.generation import Use
from rlx_run.runner.source import USES
from rlx_run.server.models.entry import Entry, entry_for
from rlx_run.server.models.flags import ModelFlags

MAX_NAME_LENGTH = 500
# The hub's client reads a revision as a file below the cache's `refs`, so it must stay there.
REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
FLAGS = {"generate": "--weights", "embed": "--embedding-weights", "rerank": "--rerank-weights"}


class Catalog:
    """Any thread may call. All but `served_as` read files."""

    def __init__(self, flags: ModelFlags | None = None, only_named: bool = False) -> None:
        """Without `flags`, it has only the models that are added."""
        self._flags, self._only_named = flags, only_named or flags is None
        self.served: list[Entry] = []
        self._by_name: dict[str, Entry] = {}
        self._one_at_a_time = threading.Lock()  # or a burst of requests would each open the model

    def add(self, entry: Entry, *other_names: str) -> None:
        """The first model of each use is the default for it."""
        if (taken := self.served_as(entry.name)) and taken.options != entry.options:
            raise UsageError(f"two models are named {entry.name}; give one of them an alias")
        self.served += [] if taken else [entry]
        self._by_name = {name.casefold(): entry for name in other_names} | self._by_name
        self._by_name[entry.name.casefold()] = entry

    def served_as(self, name: str) -> Entry | None:
        return self._by_name.get(name.casefold())

    def find(self, name: str, use: Use | None) -> Entry:
        """With no `use`, a model of any kind will do."""
        if "/" in name or "\\" in name or self._is_known(name):
            return self.named(name)
        return self._default(use)

    def named(self, name: str) -> Entry:
        """As `find`, but with no default."""
        if len(name) > MAX_NAME_LENGTH:
            raise _not_found(name)
        for spelling in _spellings(name):
            if entry := self.served_as(spelling) or self._alias(spelling):
                return entry
        return self._download(_spellings(name)[-1])

    def entries(self) -> list[Entry]:
        """The served ones, and then the aliases and downloads that can run."""
        found = list(self.served)
        for name in self._other_names():
            with suppress(RlxError):
                if not self.served_as(name):
                    found.append(self.named(name))
        return found

    def _other_names(self) -> Iterator[str]:
        from rlx_run.checkpoint.hub.downloads import downloads, scan_cache

        if self._flags and not self._only_named:
            yield from self._flags.settings().aliases
            yield from (one.name for one in downloads(scan_cache()))

    def _is_known(self, name: str) -> bool:
        flags = self._flags
        return any(
            self.served_as(one) or (flags and flags.alias_named(one)) for one in _spellings(name)
        )

    def _default(self, use: Use | None) -> Entry:
        if entry := next((one for one in self.served if use in (None, one.card.use)), None):
            return entry
        if self.served and use == "generate":
            return self.served[0]  # whose refusal names the route that it does serve
        raise UsageError(
            f"this server has no default model to {USES[use or 'generate'][1]} with; name one of "
            f"/v1/models, or start it with {FLAGS[use or 'generate']}"
        )

    def _alias(self, name: str) -> Entry | None:
        if not (self._flags and (own := self._flags.alias_named(name))):
            return None
        if self._only_named:
            raise _not_found(name)
        return self._entry(own, own)

    def _download(self, name: str) -> Entry:
        from rlx_run.checkpoint.hub.fetch import fetch

        match = HUB_NAME.fullmatch(name)
        if self._only_named or not match or not REVISION.fullmatch(match[2] or "main"):
            raise _not_found(name)
        try:
            path = fetch(match[1], match[2], match[3], may_download=False)
        except ModelNotFoundError:
            raise
        except (RlxError, ValueError):  # the repository has no such file or type
            raise _not_found(name) from None
        return self._entry(name, str(path))

    def _entry(self, name: str, weights: str) -> Entry:
        """A language model takes the server's flags. They would change an embedder's vectors."""

        def made(takes_flags: bool) -> Entry:
            assert self._flags
            return entry_for(name, self._flags.for_model(weights, takes_flags))

        with self._one_at_a_time, without_downloads():
            return made(True) if (plain := made(False)).card.use == "generate" else plain


def _spellings(name: str) -> list[str]:
    """Ollama's clients add a tag to a name that has none."""
    return list(dict.fromkeys((name, name.removesuffix(":latest"))))


def _not_found(name: str) -> RlxError:
    return ModelNotFoundError(
        f"this server has no model {name!r:.100}, and downloads none; /v1/models lists its models"
    )
