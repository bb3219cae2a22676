"""What sentence-transformers' files say of an embedding model. GGUF has a key for little of it."""

from pathlib import Path
from typing import Any

from rlx_run.checkpoint.base import Metadata
from rlx_run.errors import RlxError
from rlx_run.files import parse_json, read_json_object, read_text

POOLING_TYPES = {"mean": 1, "first": 2, "last": 3, "rank": 4}  # llama.cpp's numbers
NORMALIZES, LOWERCASES, MOST_TOKENS, DEFAULT_PROMPT, PROMPTS = (
    f"rlx.embedding.{name}"
    for name in ("normalizes", "lowercases", "most_tokens", "default_prompt", "prompts.")
)
MODULES, TRANSFORMER, PROMPT_FILE = FILES = (
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
USUAL_POOLING_FILE = "1_Pooling/config.json"
MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
MODES["lasttoken"] = "last"


def keys(folder: Path, arch: str) -> dict[str, Any]:
    """None for a model that writes text."""
    modules = _modules(folder)
    if "Pooling" not in modules and arch != "bert":
        return {}
    if odd := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise RlxError(f"{folder / MODULES} has a {min(odd):.40} module, which is not supported")
    transformer, general = _read(folder / TRANSFORMER), _read(folder / PROMPT_FILE)
    prompts = general.section("prompts")
    found = {PROMPTS + name: prompts.value(name, str, "") for name in prompts} | {
        DEFAULT_PROMPT: general.optional("default_prompt_name", str),
        NORMALIZES: "Normalize" in modules,
        LOWERCASES: transformer.optional("do_lower_case", bool),
        MOST_TOKENS: transformer.optional("max_seq_length", int) or _tokenizer_limit(folder),
    }
    if "Pooling" in modules:
        path = folder / Path(modules["Pooling"]).name / "config.json"
        found[f"{arch}.pooling_type"] = _pooling_type(path, any(prompts.values()))
    return {key: value for key, value in found.items() if value is not None}


def _modules(folder: Path) -> dict[str, str]:
    """The subfolder of each kind."""
    if not (path := folder / MODULES).is_file():
        return {}
    listed = parse_json(read_text(path), path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise RlxError(f"{path} should hold a JSON list of objects")
    modules = [Metadata(path, module) for module in listed]
    return {one.value("type", str).rpartition(".")[2]: one.value("path", str) for one in modules}


def _pooling_type(path: Path, has_prompts: bool) -> int:
    config, prefix = Metadata(path, read_json_object(path)), "pooling_mode_"
    older = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    stated = config.get("pooling_mode") or older
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in MODES:
        raise RlxError(
            f"{path} asks for pooling by {mode or 'nothing':.80}, which is not supported"
        )
    if has_prompts and not config.value("include_prompt", bool, True):
        raise RlxError(f"{path} leaves the prompt out of the pooling, which is not supported")
    return POOLING_TYPES[MODES[mode]]


def _tokenizer_limit(folder: Path) -> int | None:
    """Transformers writes a huge number for none."""
    limit = _read(folder / "tokenizer_config.json").get("model_max_length")
    return limit if type(limit) is int and limit < 2**31 else None


def _read(path: Path) -> Metadata:
    return Metadata(path, read_json_object(path) if path.is_file() else {})
