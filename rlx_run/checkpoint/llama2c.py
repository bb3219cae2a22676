"""Reads llama2.c checkpoints (versions 0, 1 and 2), and its tokenizer.bin."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Checkpoint, Metadata, string_table
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.checkpoint.mapped import MappedFile
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.checkpoint.vocabulary import MAX_TOKENS, TokenType, piece_type
from rlx_run.errors import RlxError

MAGIC = b"24ka"
MAX_LAYERS = 4096
SIZES, HEADER_BYTES = struct.Struct("<7i"), 256
BOS = 1
# These models end a story with the start token. Their prompts are plain text, but for a chat.
PROMPT_SETTINGS = {
    "tokenizer.ggml.eos_token_ids": np.array([BOS], np.uint32),
    "tokenizer.rlx.implied_template": "llama2",
}
ATTENTION, FFN = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_down", "ffn_up")
FIRST_ORDER = ("token_embd", "attn_norm", *ATTENTION, "ffn_norm", *FFN, "output_norm", "rope")
LATER_ORDER = ("attn_norm", "ffn_norm", "output_norm", "token_embd", *ATTENTION, *FFN)


@dataclass(frozen=True)
class Header:
    version: int
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    context: int
    tied: bool
    group: int  # of weights that share a scale, in version 2

    @classmethod
    def parse(cls, start: bytes) -> Self | None:
        """None unless the sizes make sense, which is all that marks a file of version 0."""
        start = start.ljust(HEADER_BYTES, b"\0")
        if start.startswith(MAGIC):
            header = cls(*struct.unpack_from("<8i?i", start, len(MAGIC)))
        else:
            hidden, ffn, layers, heads, kv_heads, vocab, context = SIZES.unpack_from(start)
            header = cls(0, hidden, ffn, layers, heads, kv_heads, abs(vocab), context, vocab > 0, 0)
        fit = min(header.hidden, header.ffn, header.kv_heads, header.vocab, header.context) > 0
        fit = fit and header.heads >= header.kv_heads and header.hidden % header.heads == 0
        return header if fit and 0 < header.layers <= MAX_LAYERS else None

    def layout(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each tensor's name and shape, in the order of the file."""
        hidden, ffn, head_dim = self.hidden, self.ffn, self.hidden // self.heads
        outer = dict.fromkeys(("token_embd", "output"), (self.vocab, hidden))
        once: dict[str, tuple[int, ...]] = {
            **outer,
            "output_norm": (hidden,),
            "rope": (self.context * head_dim,),
        }
        each: dict[str, tuple[int, ...]] = {"ffn_down": (hidden, ffn)}
        each |= dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,))
        each |= dict.fromkeys(("attn_q", "attn_output"), (hidden, hidden))
        each |= dict.fromkeys(("attn_k", "attn_v"), (self.kv_heads * head_dim, hidden))
        each |= dict.fromkeys(("ffn_gate", "ffn_up"), (ffn, hidden))
        for kind in (
            *(LATER_ORDER if self.version else FIRST_ORDER),
            *["output"] * (not self.tied),
        ):
            if kind in once:
                yield f"{kind}.weight", once[kind]
            else:
                yield from ((f"blk.{i}.{kind}.weight", each[kind]) for i in range(self.layers))


def read_llama2c(path: Path) -> Checkpoint:
    file = MappedFile(path)
    if (header := Header.parse(file.bytes[:HEADER_BYTES].tobytes())) is None:
        raise RlxError(f"{path} is not a llama2.c checkpoint, or its header is damaged")
    if header.version not in (0, 1, 2):
        raise RlxError(f"{path} is llama2.c version {header.version}; 0, 1 and 2 are read")
    sizes = {
        "block_count": header.layers,
        "context_length": header.context,
        "embedding_length": header.hidden,
        "feed_forward_length": header.ffn,
        "attention.head_count": header.heads,
        "attention.head_count_kv": header.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    keys = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in sizes.items()}
    tensors = _tensors(file, header)

    def read_vocabulary() -> Metadata:
        beside = (path.with_name(name) for name in (f"tok{header.vocab}.bin", "tokenizer.bin"))
        found = next((tokenizer for tokenizer in beside if tokenizer.is_file()), None)
        vocabulary = read_tokenizer_bin(found) if found else Metadata(path)
        vocabulary.update(PROMPT_SETTINGS)
        return vocabulary

    return Checkpoint.of_tensors(
        path, "llama2c", Metadata(path, keys), lambda: dict(tensors), read_vocabulary
    )


def _tensors(file: MappedFile, header: Header) -> dict[str, Tensor]:
    tensors, at = {}, HEADER_BYTES if file.bytes[:4].tobytes() == MAGIC else SIZES.size
    for name, shape in header.layout():
        count = math.prod(shape)
        if header.version == 2 and len(shape) == 2:
            if header.group < 1 or count % header.group:
                raise file.damaged(f"its group size, {header.group}, does not divide tensor {name}")
            codes = file.tensor(name, blocks.PLAIN_INT8, shape, at)
            scales = file.span(at + count, 4 * count // header.group, f"tensor {name}")
            tensors[name] = _scaled(codes, scales.view("<f4"), header.group)
            at += count + len(scales)
        else:
            tensors[name] = file.tensor(name, blocks.F32, shape, at)
            at += 4 * count
    if at != len(file.bytes):
        raise file.damaged(f"its llama2.c header implies {at} bytes, and it has {len(file.bytes)}")
    tensors.pop("rope.weight", None)  # tables of cosines and sines, which follow from the config
    return tensors


def _scaled(codes: Tensor, scales: np.ndarray, group: int) -> Tensor:
    """Groups run over the whole matrix, and so may straddle rows."""
    columns, block = codes.shape[-1], blocks.Q8_0.weights
    packs = group % block == 0 and columns % block == 0

    @np.errstate(all="ignore")
    def read(start: int, stop: int) -> Bytes:
        rows = codes.read(start, stop)
        own = scales[np.arange(start * columns, stop * columns, block if packs else 1) // group]
        if packs:
            return blocks.with_scales(own, rows.reshape(-1, block)).reshape(len(rows), -1)
        return blocks.encode(blocks.F32, rows.view(np.int8) * own.reshape(rows.shape))

    return codes.derived(blocks.Q8_0 if packs else blocks.F32, read)


def read_tokenizer_bin(path: Path) -> Metadata:
    file, at, scores, tokens = MappedFile(path), 4, [], list[str]()
    while at < len(file.bytes):
        score, length = struct.unpack("<fI", file.span(at, 8, "a token").data)
        text = str(file.span(at + 8, length, "a token").data, "utf-8", "replace")
        at += 8 + length
        scores.append(score)
        tokens.append(text.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}"))
        if len(tokens) > MAX_TOKENS:
            raise file.damaged(f"it has more than {MAX_TOKENS} tokens")
    if [token.strip() for token in tokens[:3]] != ["<unk>", "<s>", "</s>"]:
        raise RlxError(f"{path} is not a llama2.c tokenizer: it starts with other tokens")
    tokens[:3] = map(str.strip, tokens[:3])
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    types += map(piece_type, tokens[3:])
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": string_table(tokens),
        "tokenizer.ggml.scores": np.array(scores, np.float32),
        "tokenizer.ggml.token_type": np.array(types, np.int32),
    }
    return Metadata(path, keys)
