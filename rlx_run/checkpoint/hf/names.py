"""The names that most decoders' tensors have in Hugging Face folders, and in GGUF."""

import re
from collections.abc import Mapping

DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.w1": "ffn_gate",
    "mlp.w2": "ffn_down",
    "mlp.w3": "ffn_up",
}
# The starts of the names in the part for images, where that has its usual name.
IMAGE_TOWER = tuple(
    f"{outer}{part}."
    for outer in ("", "model.")
    for part in ("vision_tower", "multi_modal_projector")
)
TENSOR_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+?)(\.(?:weight|bias|scales|weight\.qb))?")


def gguf_name(name: str, names: Mapping[str, str]) -> str:
    """An unknown name is kept, for the model to refuse. A single expert's ends in its number."""
    plain = re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)
    plain = re.sub(r"^(?=layers\.|embed_tokens\.|norm\.)", "model.", plain)  # saved with no head
    plain = plain.replace(".block_sparse_moe.", ".mlp.")
    if expert := re.search(r"experts(\.\d+)\.", plain):
        plain = plain.replace(expert[0], "")
    if not (match := TENSOR_NAME.fullmatch(plain)) or match[2] not in names:
        return name
    block = f"blk.{match[1]}." if match[1] else ""
    return f"{block}{names[match[2]]}{expert[1] if expert else ''}{match[3] or ''}"
