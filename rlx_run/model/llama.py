"""The forward pass of Llama, Qwen2 (which adds biases) and Qwen3 (which normalizes Q and K)."""

from rlx_run.errors import RlxError
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.ops import Attention, Embed, Linear, Norm, Op, Rope, Wanted, in_order
from rlx_run.model.rope import Rotation
from rlx_run.model.weights import Weights


def forward(config: LlamaBaseConfig, weights: Weights) -> list[Op]:
    """The operations that turn tokens into the logits of the wanted ones."""
    hidden, ffn, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    q_size, kv_size = config.num_heads * head_dim, config.num_kv_heads * head_dim
    rotation = _rotation(config, weights)

    def norm(x: Op, name: str, size: int = hidden) -> Op:
        return Norm(x, weights.take(f"{name}.weight", size), config.rms_norm_eps)

    def linear(x: Op, name: str, rows: int, columns: int, residual: Op | None = None) -> Op:
        weight = weights.take(f"{name}.weight", rows, columns)
        return Linear(x, weight, weights.optional(f"{name}.bias", rows), residual=residual)

    embedding = weights.take("token_embd.weight", config.vocab_size, hidden)
    x: Op = Embed(embedding)
    for layer in range(config.num_layers):
        block = f"blk.{layer}"
        h = norm(x, f"{block}.attn_norm")
        k = linear(h, f"{block}.attn_k", kv_size, hidden)
        v = linear(h, f"{block}.attn_v", kv_size, hidden)
        if layer == config.num_layers - 1:  # later tokens need no more than these keys and values
            x, h = Wanted(x), Wanted(h)
        q = linear(h, f"{block}.attn_q", q_size, hidden)
        if config.arch == "qwen3":
            q = norm(q, f"{block}.attn_q_norm", head_dim)
            k = norm(k, f"{block}.attn_k_norm", head_dim)
        h = Attention(Rope(q, rotation), Rope(k, rotation), v, head_dim)
        x = linear(h, f"{block}.attn_output", hidden, q_size, residual=x)

        up = weights.take(f"{block}.ffn_up.weight", ffn, hidden)
        gate = weights.take(f"{block}.ffn_gate.weight", ffn, hidden)
        h = Linear(norm(x, f"{block}.ffn_norm"), up, gate=gate)
        x = linear(h, f"{block}.ffn_down", hidden, ffn, residual=x)

    tied = config.tied_embeddings
    head = embedding if tied else weights.take("output.weight", config.vocab_size, hidden)
    logits = Linear(norm(x, "output_norm"), head)
    weights.refuse_leftovers()
    return in_order(logits)


def _rotation(config: LlamaBaseConfig, weights: Weights) -> Rotation:
    pairs = config.head_dim // 2
    read = weights.take if config.rope.scaling == "llama3" else weights.optional
    tensor = read("rope_freqs.weight", pairs)
    divisors = tensor.floats().tolist() if tensor else [1.0] * pairs
    if min(divisors) < 1e-3:
        raise RlxError("tensor rope_freqs.weight holds a divisor near or below 0; it is damaged")
    return config.rope.rotation(config.head_dim, divisors, interleaved=config.arch == "llama")
