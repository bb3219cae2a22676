"""The parts that forward passes are made of. Each takes its tensors by their names in GGUF."""

from rlx_run.errors import RlxError
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.hadamard import RotatedBasis
from rlx_run.model.ops import Attention, Embed, Gate, Heads, Linear, Norm, Op, Rope, Wanted
from rlx_run.model.rope import Rotation
from rlx_run.model.weights import Weights


class Layers:
    def __init__(
        self, config: LlamaBaseConfig, weights: Weights, basis: RotatedBasis, kv_type: str
    ) -> None:
        if kv_type == "q8" and config.head_dim % 32:
            raise RlxError(
                f"--kv-type q8 needs a head size that 32 divides; this model's is {config.head_dim}"
            )
        self._kv_type = kv_type
        self._config, self.weights, self.basis = config, weights, basis
        self._embedding = weights.take("token_embd.weight", config.vocab_size, config.hidden_size)

    def embed(self) -> Op:
        return self.basis.after_embedding(Embed(self._embedding))

    def norm(self, x: Op, name: str, size: int | None = None) -> Op:
        weight = self.weights.take(f"{name}.weight", size or x.width)
        return Norm(x, weight, self._config.rms_norm_eps)

    def linear(self, x: Op, name: str, rows: int, residual: Op | None = None) -> Op:
        weight = self.weights.take(f"{name}.weight", rows, x.width)
        bias = self.weights.optional(f"{name}.bias", rows)
        return Linear(self.basis.input_of(weight, x), weight, bias, residual=residual)

    def rotation(self, dims: int, interleaved: bool) -> Rotation:
        """Of the first `dims` elements of each head."""
        rope, head_dim = self._config.rope, self._config.head_dim
        read = self.weights.take if rope.scaling == "llama3" else self.weights.optional
        tensor = read("rope_freqs.weight", dims // 2)
        divisors = tensor.floats().tolist() if tensor else [1.0] * (dims // 2)
        if min(divisors) < 1e-3:
            raise RlxError(
                "tensor rope_freqs.weight holds a divisor near or below 0; it is damaged"
            )
        return rope.rotation(dims, divisors, interleaved, unrotated=head_dim - dims)

    def attention(
        self, x: Op, layer: int, rotation: Rotation, head_norms: bool, gated: bool = False
    ) -> Op:
        """If it is `gated`, each query head is followed by a gate for that head's result."""
        config, block = self._config, f"blk.{layer}"
        heads, head_dim = config.num_heads, config.head_dim
        h = self.norm(x, f"{block}.attn_norm")
        k = self.linear(h, f"{block}.attn_k", config.num_kv_heads * head_dim)
        v = self.linear(h, f"{block}.attn_v", config.num_kv_heads * head_dim)
        x, h = self.needed(layer, x), self.needed(layer, h)
        q = self.linear(h, f"{block}.attn_q", (1 + gated) * heads * head_dim)
        if gated:
            q, gate = (Heads(q, head_dim, tuple(range(first, 2 * heads, 2))) for first in (0, 1))
        if head_norms:
            q = self.norm(q, f"{block}.attn_q_norm", head_dim)
            k = self.norm(k, f"{block}.attn_k_norm", head_dim)
        h = Attention(Rope(q, rotation), Rope(k, rotation), v, head_dim, self._kv_type)
        if gated:
            h = Gate(h, gate, "sigmoid")
        return self.linear(h, f"{block}.attn_output", x.width, residual=x)

    def feed_forward(self, x: Op, layer: int, norm_name: str) -> Op:
        block, shape = f"blk.{layer}", (self._config.intermediate_size, x.width)
        up, gate = (self.weights.take(f"{block}.ffn_{n}.weight", *shape) for n in ("up", "gate"))
        h = self.norm(x, f"{block}.{norm_name}")
        for_up, for_gate = self.basis.input_of(up, h), self.basis.input_of(gate, h)
        if for_up is for_gate:
            h = Linear(for_up, up, gate=gate)
        else:
            h = Gate(Linear(for_up, up), Linear(for_gate, gate), "silu")
        return self.linear(h, f"{block}.ffn_down", x.width, residual=x)

    def logits(self, x: Op) -> Op:
        head = self._embedding
        if not self._config.tied_embeddings:
            head = self.weights.take("output.weight", *head.shape)
        return Linear(self.basis.input_of(head, self.norm(x, "output_norm")), head)

    def needed(self, layer: int, x: Op) -> Op:
        """Once the last layer has remembered every token, only the wanted ones go on."""
        return Wanted(x) if layer == self._config.num_layers - 1 else x
