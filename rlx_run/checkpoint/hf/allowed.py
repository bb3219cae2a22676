"""Checks a settings file against a list of what it may say, so that nothing is ignored unseen.

A list is a string of words. `key` allows any value, and may have `*` in it. `key=a|b` allows
only those values, or a list of them. Any other key must be off: null, false, zero or empty.
A later `key=` replaces an earlier one.
"""

import re
from collections.abc import Mapping
from fnmatch import translate
from pathlib import Path
from typing import Any

from rlx_run.errors import RlxError

# What the programs that train, convert and serve a model note in any of its files.
NOTES = """
    _* *_version *_path *_file *_dir *name *_date *_hash *_commit *_url *_info *metadata *dtype
    version revision license author* description comment* note* source base_model* model_id
    auto_map* trust_remote_code *attn_implementation unsloth* mlx* swift* transformers.js_config
"""


def check_keys(source: Path, settings: Mapping[str, Any], allowed: str, remedy: str = "") -> None:
    words = [word.partition("=") for word in f"{NOTES} {allowed}".split()]
    limited = {key: values.split("|") for key, _, values in words if values}
    free = re.compile("|".join(translate(key) for key, _, values in words if not values))
    for key, value in settings.items():
        if key in limited:
            listed = value if isinstance(value, list) else [value]
            odd = [one for one in listed if one is not None and _spelled(one) not in limited[key]]
            if odd:
                raise unsupported(source, key, odd[0], remedy)
        elif value and not free.match(key):
            raise unsupported(source, key, value, remedy or "; if it is only a note, remove it")


def unsupported(source: Path, key: str, value: Any, remedy: str = "") -> RlxError:
    return RlxError(f"{source} sets {key:.80} to {value!r:.60}, which is not supported{remedy}")


def _spelled(value: Any) -> str:
    return str(value).lower().removesuffix(".0")
