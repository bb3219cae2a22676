"""The parts that forward passes are made of. Each takes its tensors by their names in GGUF."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import EMBEDDING, HEAD, Metadata
from rlx_run.checkpoint.embedding_keys import DENSE_NAMES
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError
from rlx_run.model import ops
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.hadamard import RotatedBasis
from rlx_run.model.ops import Activation, Gate, Heads, Linear, Op, Rope
from rlx_run.model.rope import Rotation
from rlx_run.model.weights import Weights


class Layers:
    def __init__(
        self,
        config: LlamaBaseConfig,
        weights: Weights,
        metadata: Metadata,
        kv_type: str,
        context: int,
        drafts: bool = False,
    ) -> None:
        """If it `drafts`, one more layer follows the model's own, and needs every token."""
        self.kv_type, self.context, self.epsilon = kv_type, context, config.rms_norm_eps
        self._config, self.weights, self.metadata = config, weights, metadata
        self.basis = RotatedBasis(metadata, config.tied_embeddings)
        self._embedding = weights.take(EMBEDDING, config.vocab_size, config.hidden_size)
        self.drafts = drafts
        self.last_layer = config.num_layers - 1 + drafts if config.IS_CAUSAL else -1
        self.draft_block: ops.DraftBlock | None = None
        self._shared_product = cache(Linear)  # the parts of a fused matrix have one lora_a
        self._wanted = cache(ops.Wanted)

    def embed(self, scale: float = 1.0) -> Op:
        x = self.basis.after_embedding(ops.Embed(self._embedding, scale))
        for a, b in self.weights.updates(EMBEDDING, self._embedding.shape[::-1]):
            x = Linear(ops.Embed(a, scale), b, residual=x)
        return x

    def inputs(self, scale: float = 1.0) -> Op:
        """`embed`, for a model whose tokens may stand for the vectors of a picture."""
        return ops.Splice(self.embed(scale))

    def norm(self, x: Op, name: str, size: int | None = None) -> ops.Norm:
        weight = self.weights.take(f"{name}.weight", size or x.width)
        return ops.Norm(x, weight, self.epsilon)

    def layer_norm(self, x: Op, name: str, has_bias: bool = True) -> Op:
        weight = self.weights.take(f"{name}.weight", x.width)
        bias = (self.weights.take if has_bias else self.weights.optional)(f"{name}.bias", x.width)
        return ops.Norm(x, weight, self.epsilon, bias or filled(x.width, 0))

    def linear(
        self, x: Op, name: str, rows: int, residual: Op | None = None, regrouped: Op | None = None
    ) -> Linear:
        """A rotated matrix may read x with its heads `regrouped`. An adapter still reads x."""
        weight = self.weights.take(f"{name}.weight", rows, x.width)
        bias = self.weights.optional(f"{name}.bias", rows)
        rotated = self.basis.input_of(weight, regrouped or x)
        return self._adapted(Linear(rotated, weight, bias, residual=residual), x, weight.name)

    def split(self, block: str, fused: str, *stack: int, columns: int = 0, **heights: int) -> None:
        """A file may join matrices that read the hidden state. Each layer's names tell."""
        name, parts = f"{block}.{fused}", {f"{block}.{part}": n for part, n in heights.items()}
        if self.weights.split(name, parts, columns or self._config.hidden_size, *stack):
            self.basis.split(name, parts)

    def rotation(self, dims: int, interleaved: bool = False) -> Rotation:
        """Of the first `dims` elements of each head."""
        rope, take = self._config.rope, self.weights.take
        if rope.scaling == "longrope":
            short, long = (take(f"rope_factors_{n}.weight", dims // 2) for n in ("short", "long"))
            tensor: Tensor | None = long if self.context > rope.original_context else short
        else:
            read = take if rope.scaling == "llama3" else self.weights.optional
            tensor = read("rope_freqs.weight", dims // 2)
        divisors = tensor.floats().tolist() if tensor else []
        if tensor and min(divisors) < 1e-3:
            raise RlxError(f"tensor {tensor.name} holds a divisor near or below 0; it is damaged")
        return rope.rotation(dims, divisors, interleaved, unrotated=self._config.head_dim - dims)

    def attention(
        self,
        x: Op,
        layer: int,
        rotation: Rotation | None,
        norm_after: str | None = None,
        **settings: Any,
    ) -> Op:
        """The whole block, with the settings of `attended`."""
        block = f"blk.{layer}"
        h = self.attended(self.norm(x, f"{block}.attn_norm"), layer, rotation, **settings)
        return self.added(self.needed(layer, x), h, block, "attn_output", norm_after)

    def attended(
        self,
        h: Op,
        layer: int,
        rotation: Rotation | None,
        head_norms: bool = False,
        gated: bool = False,
        query_rotation: Rotation | None = None,
        **settings: Any,
    ) -> Op:
        """If it is `gated`, each query head is followed by a gate for that head's result."""
        config, block = self._config.layer(layer), f"blk.{layer}"
        heads, head_dim = config.num_heads, config.head_dim
        queries, keys = (2 if gated else 1) * heads * head_dim, config.num_kv_heads * head_dim
        self.split(block, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)
        k: Op = self.linear(h, f"{block}.attn_k", keys)
        v = self.linear(h, f"{block}.attn_v", keys)
        q: Op = self.linear(self.needed(layer, h), f"{block}.attn_q", queries)
        if gated:
            q, gate = (Heads(q, head_dim, tuple(range(first, 2 * heads, 2))) for first in (0, 1))
        if head_norms:
            q = self.norm(q, f"{block}.attn_q_norm", head_dim)
            k = self.norm(k, f"{block}.attn_k_norm", head_dim)
        if rotation:
            q, k = Rope(q, query_rotation or rotation), Rope(k, rotation)
        h = self.attend(q, k, v, layer, **settings)
        return Gate(h, gate, "sigmoid") if gated else h

    def attend(self, q: Op, k: Op, v: Op, layer: int, **settings: Any) -> ops.Attention:
        head_dim, window = (config := self._config.layer(layer)).head_dim, config.window
        settings |= {
            "window": window * (window < self.context),
            "is_causal": self._config.IS_CAUSAL,
        }
        if self.kv_type == "q8" and head_dim % 32:
            raise RlxError(
                Message(
                    "{kv_type} q8 needs a head size that 32 divides; this model's is {}", head_dim
                )
            )
        return ops.Attention(q, k, v, head_dim, self.kv_type, **settings)

    def feed_forward(
        self,
        x: Op,
        layer: int,
        norm: str = "ffn_norm",
        activation: Activation = "silu",
        norm_after: str | None = None,
    ) -> Op:
        return self.fed(self.norm(x, f"blk.{layer}.{norm}"), layer, x, activation, norm_after)

    def fed(
        self,
        h: Op,
        layer: int,
        x: Op | None = None,
        activation: Activation = "silu",
        norm_after: str | None = None,
    ) -> Op:
        """The block after its norm, added to any x. A layer without the plain one has experts."""
        block, experts = f"blk.{layer}", self._config.experts
        if f"{block}.ffn_gate_up.weight" in self.weights:  # programs differ on which half is which
            raise RlxError(f"the fused tensor {block}.ffn_gate_up.weight is not supported")
        if experts and f"{block}.ffn_up.weight" not in self.weights:
            if shared := experts.shared_size:  # every token uses this one, with a weight of its own
                weight = Heads(self.linear(h, f"{block}.ffn_gate_inp_shexp", 1), 1, (0,) * shared)
                inner = self._gated(h, f"{block}.ffn_{{}}_shexp.weight", shared, activation)
                x = self.added(x, Gate(inner, weight, "sigmoid"), block, "ffn_down_shexp")
            return self.experts(h, h, layer, x, activation)
        size = self._config.layer(layer).intermediate_size
        self.split(block, "ffn_up", ffn_gate=size, ffn_up=size)
        h = self._gated(h, f"{block}.ffn_{{}}.weight", size, activation)
        return self.added(x, h, block, "ffn_down", norm_after)

    def experts(self, h: Op, routed: Op, layer: int, x: Op | None, activation: Activation) -> Op:
        """They read h, and their router reads `routed`."""
        block, experts, width = f"blk.{layer}", self._config.experts, h.width
        assert experts
        count, size = experts.count, experts.size
        self.split(block, "ffn_gate_up_exps", count, ffn_gate_exps=size, ffn_up_exps=size)
        tensors: dict[str, Any] = {}
        for part, shape in {
            "gate": (size, width),
            "up": (size, width),
            "down": (width, size),
        }.items():
            name = f"{block}.ffn_{part}_exps"
            tensors[part] = self.weights.take(f"{name}.weight", count, *shape)
            tensors[f"{part}_bias"] = self.weights.optional(f"{name}.bias", count, shape[0])
        scores = self.linear(routed, f"{block}.ffn_gate_inp", count)
        return ops.Experts(
            h,
            scores,
            x,
            used=experts.used,
            rescales=experts.rescales,
            activation=activation,
            **tensors,
        )

    def logits(self, x: Op, cap: float = 0.0, divisor: float = 1.0) -> Op:
        """Or what a model that embeds or ranks has in their place."""
        x = self.norm(x, "output_norm")
        if divisor != 1 and not self._config.pooling:  # The head is linear.
            x = replace(x, weight=divided(x.weight, divisor))
        return self.result(x, cap)

    def result(self, x: Op, cap: float = 0.0) -> Op:
        """`logits`, after the last norm."""
        if not (pooling := self._config.pooling):
            return replace(self.head(x), cap=cap)
        self.weights.skip(range(0), prefixes=(HEAD,))
        if pooling.kind == "rank":
            return self.linear(x, "cls.output", 2)  # yes and no
        if not self._config.IS_CAUSAL:
            x = ops.Pooled(x, is_mean=pooling.kind == "mean")
        for name, (size, has_tanh) in zip(DENSE_NAMES, pooling.dense, strict=False):
            x = replace(self.linear(x, name, size), cap=float(has_tanh))
        return x

    def head(self, x: Op) -> Linear:
        return self._adapted(Linear(self.basis.input_of(self._head, x), self._head), x, HEAD)

    @cached_property
    def _head(self) -> Tensor:
        is_tied = self._config.tied_embeddings
        return self._embedding if is_tied else self.weights.take(HEAD, *self._embedding.shape)

    def needed(self, layer: int, x: Op) -> Op:
        """Once the last layer has remembered every token, only the wanted ones go on."""
        return self._wanted(x) if layer == self.last_layer else x

    def added(self, x: Op | None, h: Op, block: str, name: str, norm: str | None = None) -> Op:
        """Ends a block, by projecting its result and adding that to any input."""
        name, width = f"{block}.{name}", self._config.hidden_size
        if norm is None:
            return self.linear(h, name, width, residual=x)
        h = self.norm(self.linear(h, name, width), f"{block}.{norm}")
        return ops.Add(x, h) if x else h

    def _gated(self, x: Op, names: str, rows: int, activation: Activation) -> Op:
        """One operation where it can be, since that is faster."""
        weights = [self.weights.take(names.format(part), rows, x.width) for part in ("up", "gate")]
        plain = [Linear(self.basis.input_of(weight, x), weight) for weight in weights]
        up, gate = adapted = [self._adapted(one, x, one.weight.name) for one in plain]
        if adapted == plain and up.x is gate.x:
            return replace(up, gate=gate.weight, activation=activation)
        return Gate(up, gate, activation)

    def _adapted(self, product: Linear, x: Op, name: str) -> Linear:
        """Adds B(Ax) for each LoRA adapter, which leaves the matrix itself packed."""
        for a, b in self.weights.updates(name, product.weight.shape):
            product = Linear(self._shared_product(x, a), b, residual=product)
        return product


def filled(size: int, value: float) -> Tensor:
    return Tensor.of_floats(f"all {value}", np.full(size, value, np.float32))


def divided(vector: Tensor, divisor: float) -> Tensor:
    """A norm's weights can so take on a factor that would otherwise need an operation."""
    return Tensor.of_floats(vector.name, vector.floats() / np.float32(divisor))
