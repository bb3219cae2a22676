"""The RoPE settings of a Hugging Face config.json, said in GGUF's keys and tensors."""

from collections.abc import Container
from decimal import Decimal
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.rope_math import fixed_precision, llama3_divisors
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

ORIGINAL_CONTEXT = "original_max_position_embeddings"
# Transformers does not read those on the second line, or not for text.
KEYS = f"""
    rope_type type rope_theta partial_rotary_factor factor {ORIGINAL_CONTEXT}
    mrope_section mrope_interleaved finetuned attn_factor
"""
KEYS_OF_TYPE = {
    "default": "",
    "linear": "",
    "llama3": "low_freq_factor high_freq_factor",
    "longrope": "long_factor short_factor attention_factor",
    "yarn": "beta_fast=32 beta_slow=1 truncate=true",
    "proportional": "factor=1",
}


class HfRope:
    def __init__(
        self, settings: Metadata, head_dim: int, longrope_names: Container[str], more_keys: str = ""
    ) -> None:
        self._settings, self._head_dim = settings, head_dim
        newer = settings.section("rope_parameters")
        newer = newer.section("full_attention") or newer  # if each kind of layer has its own
        self.stated = rope = settings.section("rope_scaling") or newer
        base = newer.value("rope_theta", float, settings.value("rope_theta", float, 10000.0))
        self._base = rope.value("rope_theta", float, base)
        self._type = rope.value("rope_type", str, rope.value("type", str, "default"))
        if self._type in longrope_names:
            self._type = "longrope"
        if self._type not in KEYS_OF_TYPE:
            raise self._refusal(f"the RoPE scaling {self._type!r:.40}")
        check_keys(settings.source, rope, f"{KEYS} {KEYS_OF_TYPE[self._type]} {more_keys}")
        if self._type in ("llama3", "longrope", "yarn") and settings.get(ORIGINAL_CONTEXT):
            rope[ORIGINAL_CONTEXT] = settings[ORIGINAL_CONTEXT]

    def keys(self) -> dict[str, Any]:
        is_whole = self._type == "proportional"
        return {
            "rope.dimension_count": self._head_dim if is_whole else self._rotated,
            "rope.freq_base": self._base,
            **(self._longrope_keys() if self._type == "longrope" else self._scaling_keys()),
        }

    def tensors(self) -> dict[str, Tensor]:
        """GGUF keeps some scalings as tensors of divisors, and in no key."""
        divisors = {}
        if self._type == "llama3":
            divisors["rope_freqs.weight"] = self._llama3_divisors()
        elif self._type == "proportional":  # the other pairs stand still
            pairs = range(self._head_dim // 2)
            divisors["rope_freqs.weight"] = [1 if i < self._rotated // 2 else 1e30 for i in pairs]
        elif self._type == "longrope":
            for kind in ("long", "short"):
                listed = self.stated.value(f"{kind}_factor", list)
                if not listed or not all(type(x) in (int, float) and 0 < x < 1e30 for x in listed):
                    raise self._refusal(f"a {kind}_factor that is no list of positive numbers")
                divisors[f"rope_factors_{kind}.weight"] = listed
        return {
            name: Tensor.of_floats(name, np.array(x, np.float32)) for name, x in divisors.items()
        }

    @property
    def _rotated(self) -> int:
        outer = self._settings.value("partial_rotary_factor", float, 1.0)
        return int(self._head_dim * self.stated.value("partial_rotary_factor", float, outer))

    def _llama3_divisors(self) -> list[float]:
        rope = self.stated
        factor = rope.value("factor", float)
        low, high = rope.value("low_freq_factor", float), rope.value("high_freq_factor", float)
        if min(factor, self._base) <= 0 or high <= low:
            raise self._refusal(f"the RoPE scaling {dict(rope)}")
        context = rope.value(ORIGINAL_CONTEXT, int)
        return llama3_divisors(self._base, self._head_dim, factor, low, high, context)

    def _longrope_keys(self) -> dict[str, Any]:
        rope, settings = self.stated, self._settings
        original = rope.value(ORIGINAL_CONTEXT, int)
        if original < 2:
            raise self._refusal(f"an original context of {original}")
        stretch = settings.value("max_position_embeddings", float) / original
        with fixed_precision():
            growth = Decimal(max(rope.value("factor", float, stretch), 1)).ln()
            usual = float((1 + growth / Decimal(original).ln()).sqrt())
        return {
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": rope.value("attention_factor", float, usual),
        }

    def _scaling_keys(self) -> dict[str, Any]:
        rope = self.stated
        if self._type in ("default", "llama3", "proportional"):
            return {}
        original, factor = rope.optional(ORIGINAL_CONTEXT, int), rope.optional("factor", float)
        if factor is None and original:
            factor = self._settings.value("max_position_embeddings", int) / original
        return {
            "rope.scaling.type": self._type,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original,
        }

    def _refusal(self, what: str) -> RlxError:
        return RlxError(f"{self._settings.source} asks for {what}, which is not supported")
