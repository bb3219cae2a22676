"""What the files beside a Hugging Face tokenizer say: special tokens, templates and sampling."""

from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.files import read_json_object, read_text

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
SETTINGS_FILES = ("tokenizer_config.json", "generation_config.json", *TEMPLATE_FILES.values())
# Transformers once kept in these what tokenizer.json and tokenizer_config.json now hold.
OLDER_FILES = ("added_tokens.json", "special_tokens_map.json")
# An option's name in rlx-run, in generation_config.json, and after GGUF's `general.sampling.`.
SAMPLING_KEYS = (
    ("temperature", "temperature", "temp"),
    ("top_p", "top_p", "top_p"),
    ("top_k", "top_k", "top_k"),
    ("min_p", "min_p", "min_p"),
    ("repeat_penalty", "repetition_penalty", "penalty_repeat"),
)
# The caller chooses how to search and how much to write. Biases of tokens are refused.
DECODING_ADVICE = """
    do_sample temperature top_* min_p typical_p *_cutoff *_penalty penalty_alpha *ngram_size
    max_*tokens min_*tokens max_length min_length max_time num_beam* num_return_sequences
    early_stopping output_* use_cache *cache_* renormalize_logits remove_invalid_values
"""
GENERATION_KEYS = f"""
    bos_token_id eos_token_id pad_token_id unk_token_id decoder_start_token_id stop_strings
    suppress_tokens
    {DECODING_ADVICE} return_dict_in_generate *assistant* *_lookbehind prompt_lookup_num_tokens
    *compile* low_memory prefill_chunk_size use_mtp chat_format max_window_size seed
"""
# After those that are followed come the ones for batches, decoding and parsing replies. The last
# line has arguments that a trainer passed by mistake, which Transformers saves but never reads.
TOKENIZER_KEYS = """
    tokenizer_class *_token *_tokens added_tokens_decoder chat_template legacy add_prefix_space
    fix_mistral_regex *max_*len* pad* trunc* stride model_input_names return_* trim_offsets
    clean_up_tokenization_spaces errors use_default_system_prompt use_fast from_slow from_tiktoken
    backend is_local local_files_only *processor* *_pixels pretokenize_regex response_* tool_parser*
    vocab_size model model_type config device* token force_download load_in_* use_cache *thinking
    fast
"""


class Settings:
    def __init__(self, folder: Path, more_tokenizer_keys: str = "") -> None:
        self.folder = folder
        self.tokenizer, self.generation = map(self._read, SETTINGS_FILES[:2])
        allowed = f"{TOKENIZER_KEYS} {more_tokenizer_keys}"
        check_keys(folder / SETTINGS_FILES[0], self.tokenizer, allowed)
        check_keys(folder / SETTINGS_FILES[1], self.generation, GENERATION_KEYS)
        self._is_older = "added_tokens_decoder" not in self.tokenizer
        if self._is_older:
            self.tokenizer = self._read(OLDER_FILES[1]) | {
                key: value for key, value in self.tokenizer.items() if value is not None
            }

    def added_tokens(self, in_tokenizer_json: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        """By id. A later file's word on a token replaces an earlier one's."""
        older = self._read(OLDER_FILES[0]) if self._is_older else {}
        listed = self.tokenizer.get("added_tokens_decoder", {})
        return (
            {i: {"content": text, "normalized": True} for text, i in older.items()}
            | {added["id"]: added for added in in_tokenizer_json}
            | {int(i): added for i, added in listed.items()}
        )

    def is_class(self, *names: str) -> bool:
        """Transformers' classes differ in which settings they read."""
        return str(self.tokenizer.get("tokenizer_class")).startswith(names)

    def token(self, role: str) -> str | None:
        return _content(self.tokenizer.get(f"{role}_token"))

    def special_tokens(self) -> list[str]:
        """Those that are special by being named, whatever their own entries say."""
        named = [value for key, value in self.tokenizer.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = self.tokenizer.get(key) or []
            named += more.values() if isinstance(more, dict) else more
        return list(filter(None, map(_content, named)))

    def template_keys(self) -> dict[str, Any]:
        named = named_templates(self.tokenizer.get("chat_template"))
        for name, file in TEMPLATE_FILES.items():
            if (self.folder / file).is_file():
                named[name] = read_text(self.folder / file)
        keys = {
            "tokenizer.chat_template": "default",
            "tokenizer.chat_template.tool_use": "tool_use",
        }
        return {key: named[name] for key, name in keys.items() if named.get(name)}

    def sampling_keys(self) -> dict[str, Any]:
        stated = self.generation
        if stated.get("do_sample") is False:
            stated = stated | {"temperature": 0}
        return {
            f"general.sampling.{key}": (np.int32 if key == "top_k" else float)(value)
            for _, name, key in SAMPLING_KEYS
            if type(value := stated.get(name, -1)) in (int, float) and 0 <= value < 2**31
        }

    def _read(self, name: str) -> dict[str, Any]:
        return read_json_object(self.folder / name) if (self.folder / name).is_file() else {}


def named_templates(listed: Any) -> dict[str, Any]:
    """Of a tokenizer_config.json's `chat_template`, which holds one template or several."""
    if isinstance(listed, list):
        entries = (entry for entry in listed if isinstance(entry, dict))
        return {str(entry.get("name")): entry.get("template") for entry in entries}
    return dict(listed) if isinstance(listed, dict) else {"default": listed}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
