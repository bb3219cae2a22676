"""One tiny Llama, written in each format by that format's own description."""

import json
import struct
from dataclasses import dataclass
from functools import cached_property

import gguf
import numpy as np

from rlx_run.text.tokenizer.sentence_piece import SPACE

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += [" ", *"abcdefghij", " a", "ab", " ab"]
HF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
PROJECTIONS = {"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_output": "o"}


@dataclass
class Tiny:
    tied: bool = True
    hidden: int = 64
    ffn: int = 128
    heads: int = 4
    kv_heads: int = 2
    layers: int = 2
    context: int = 96

    @cached_property
    def weights(self):
        """By GGUF's names, with its order of rows."""
        d, f, kv = self.hidden, self.ffn, self.hidden // self.heads * self.kv_heads
        layer = {"attn_norm": (d,), "attn_q": (d, d), "attn_k": (kv, d), "attn_v": (kv, d)}
        layer |= {"attn_output": (d, d), "ffn_norm": (d,)}
        layer |= {"ffn_gate": (f, d), "ffn_down": (d, f), "ffn_up": (f, d)}
        shapes = {"token_embd": (len(PIECES), d), "output_norm": (d,)}
        shapes |= {f"blk.{i}.{k}": s for i in range(self.layers) for k, s in layer.items()}
        shapes |= {} if self.tied else {"output": (len(PIECES), d)}
        rng = np.random.default_rng(0)
        return {
            name: (rng.normal(1, 0.2, s) if len(s) == 1 else rng.normal(0, s[1] ** -0.5, s)).astype(
                "f4"
            )
            for name, s in shapes.items()
        }

    def gguf(self, path, **settings):
        writer = gguf.GGUFWriter(path, "llama", **settings)
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(self.ffn)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("llama")
        writer.add_token_list([piece.replace(" ", SPACE) for piece in PIECES])
        writer.add_token_scores([-float(i) for i in range(len(PIECES))])
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (len(PIECES) - 259))
        for name, values in self.weights.items():
            writer.add_tensor(f"{name}.weight", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def llama2c(self, path, version, group=32):
        def all_of(*kinds):
            return [v for k in kinds for n, v in self.weights.items() if n.split(".")[-1] == k]

        def int8(values):
            return b"".join(part.tobytes() for part in in_int8(values, group))

        sizes = [
            self.hidden,
            self.ffn,
            self.layers,
            self.heads,
            self.kv_heads,
            len(PIECES),
            self.context,
        ]
        attention, ffn = list(PROJECTIONS), ["ffn_gate", "ffn_down", "ffn_up"]
        if version == 0:
            sizes[5] *= 1 if self.tied else -1
            header = struct.pack("<7i", *sizes)
            parts = all_of("token_embd", "attn_norm", *attention, "ffn_norm", *ffn, "output_norm")
            parts += [np.zeros(self.context * self.hidden // self.heads, "f4"), *all_of("output")]
        else:
            header = struct.pack(
                "<I8iBi", 0x616B3432, version, *sizes, self.tied, group * (version == 2)
            )
            header = header.ljust(256, b"\0")
            parts = all_of(
                "attn_norm", "ffn_norm", "output_norm", "token_embd", *attention, *ffn, "output"
            )
        body = (int8(p) if version == 2 and p.ndim == 2 else p.tobytes() for p in parts)
        path.write_bytes(header + b"".join(body))

        pieces = [f"\n{p}\n" if i in (1, 2) else p for i, p in enumerate(PIECES)]
        entries = (struct.pack("<fI", -i, len(p)) + p.encode() for i, p in enumerate(pieces))
        path.with_name("tokenizer.bin").write_bytes(struct.pack("<I", 6) + b"".join(entries))
        return path

    def safetensors(self, folder, store=None, **config):
        """`store(values)` gives a projection's entries, as {suffix: (dtype, shape, bytes)}."""
        header, data = {}, b""
        for name, values in self.weights.items():
            if name.endswith(("attn_q", "attn_k")):
                pairs = values.reshape(-1, self.hidden // self.heads // 2, 2, self.hidden)
                values = pairs.swapaxes(1, 2).reshape(values.shape)
            is_projection = values.ndim == 2 and name.startswith("blk")
            entries = store(values) if store and is_projection else {"weight": floats(values)}
            for suffix, (dtype, shape, content) in entries.items():
                offsets = [len(data), len(data := data + content)]
                entry = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
                header[f"{hf_name(name)}.{suffix}"] = entry
        folder.mkdir(exist_ok=True)
        text = json.dumps(header).encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
        config |= {"model_type": "llama", "hidden_size": self.hidden, "rms_norm_eps": 1e-5}
        config |= {"intermediate_size": self.ffn, "num_hidden_layers": self.layers}
        config |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": self.tied}))
        return folder


def hf_name(name):
    """The first name that the `gguf` package knows for it in Transformers' Llama."""
    usual = (
        "model.embed_tokens",
        "model.norm",
        "lm_head",
        "input_layernorm",
        "post_attention_layernorm",
        "_proj",
    )
    names = (hf for hf, (_, ours) in HF_NAMES.mapping.items() if ours == name)
    return next(hf for hf in names if hf.startswith(("model.", "lm_head")) and hf.endswith(usual))


def floats(values):
    return "F32", values.shape, values.astype("f4").tobytes()


def jq4(values):
    groups = values.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1) / -8
    nibbles = (np.rint(groups / scales) + 8).clip(0, 15).astype("u1")
    codes = (nibbles[:, :16] | nibbles[:, 16:] << 4).tobytes()
    return {
        "weight": ("Q4", values.shape, codes),
        "weight.qb": floats(scales.reshape(len(values), -1)),
    }


def in_int8(values, group):
    groups = values.reshape(-1, group)
    scales = np.abs(groups).max(axis=1, keepdims=True) / 127
    return np.rint(groups / scales).astype("i1"), scales


def jq8(values):
    codes, scales = in_int8(values, 32)
    return {
        "weight": ("I8", values.shape, codes.tobytes()),
        "weight.qb": floats(scales.reshape(len(values), -1)),
    }
