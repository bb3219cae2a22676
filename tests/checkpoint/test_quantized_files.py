"""Files that llama.cpp's own quantizer wrote run packed, and close to the weights they were."""

import decimal
import difflib
import heapq
import inspect
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from layouts import ENCODERS
from random_models import SMALL, Shape, write_model
from support import CROSS_ENCODER, log_softmax, rewrite, run_process
from support.peers import llama_cpp_kl

from rlx_run import load
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.architectures import ARCHITECTURES

pytestmark = pytest.mark.skipif(
    not shutil.which("llama-quantize"), reason="needs llama.cpp's llama-quantize on the PATH"
)
IN_32 = ["Q4_1", "Q5_0", "Q5_1"]
IN_256 = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0"]
UNKNOWN_TO_IT = ("mpnet", "qwen4exp")  # at least in the release that conda-forge has


def quantized(source, recipe, *flags):
    path = source.with_name(f"{recipe}.gguf")
    ran = subprocess.run(["llama-quantize", *flags, source, path, recipe, "1"], capture_output=True)
    assert ran.returncode == 0, ran.stderr[-2000:]
    return path


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch not in UNKNOWN_TO_IT])
def test_every_architecture(tmp_path, arch):
    source = write_model(tmp_path / "m.gguf", "F16", replace(SMALL[arch], hadamard_block=0))
    if arch == "bert":  # with one token type, as XLM-RoBERTa has
        one = read_gguf(source).read_tensors()["token_types.weight"].floats()[:1]
        changes = {"token_types.weight": Tensor.of_floats("", one)}
        source = rewrite(source, tmp_path / "one.gguf", {}, changes)
    path = quantized(source, "Q8_0")
    assert read_gguf(path).read_tensors()["token_embd.weight"].type.name == "Q8_0"
    if arch in ENCODERS:
        before, after = (load(file).embed(["some words"])[0] for file in (source, path))
        assert before @ after > (0.995 if arch == "modern-bert" else 0.999)
    else:
        before, after = (log_softmax(load(file).prefill([5, 6, 7])) for file in (source, path))
        assert np.exp(before) @ (before - after) < 0.03  # unrelated logits would give about 2
    load(quantized(source, "Q4_K_M")).close()


def test_a_reranker(cli, download, tmp_path):
    """The quantizer writes its head, a matrix of one row, as a vector."""
    source = tmp_path / "m.gguf"
    assert cli("convert", download(CROSS_ENCODER), "-o", source).status == 0
    path = quantized(source, "Q8_0")
    assert read_gguf(path).shapes()["cls.output.weight"] == (384,)
    documents = ["Paris is the capital of France.", "France has many large cities.", "Cats purr."]
    before, after = (
        [one["relevance_score"] for one in load(file).rerank("France's capital?", documents)]
        for file in (source, path)
    )
    assert after == pytest.approx(before, abs=0.02)


def mean_kl(cli, source, recipe, tmp_path):
    path = quantized(source, recipe)
    (text := tmp_path / "text.txt").write_text(inspect.getdoc(difflib.SequenceMatcher)[:900])
    ran = cli("perplexity", "-w", path, "--input", text, "--kl", "--json")
    assert "no kernel" not in ran.err
    assert recipe.removesuffix("_M") in cli("inspect", "-w", path, "--json").json["tensor_types"]
    print(f"mean KL: {ran.json['mean_kl']:.5f}")
    return ran.json["mean_kl"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", IN_256)
def test_a_model_256_wide(cli, tmp_path, recipe):
    source = write_model(tmp_path / "m.gguf", "F16", Shape("llama"))
    assert 0 < mean_kl(cli, source, recipe, tmp_path) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("recipe", IN_32)
def test_smollm2(cli, smollm2, tmp_path, recipe):
    source = tmp_path / "m.gguf"
    assert cli("convert", "-w", smollm2, "--quantize", "F16", "-o", source).status == 0
    assert 0 < mean_kl(cli, source, recipe, tmp_path) < 0.005


@pytest.fixture(scope="module")
def with_importance(smollm2, tmp_path_factory):
    """The real SmolLM2 in F16, and the importance matrix that the IQ types need."""
    if not shutil.which("llama-imatrix"):
        pytest.skip("needs llama.cpp's llama-imatrix on the PATH")
    folder = tmp_path_factory.mktemp("importance")
    source, text, matrix = (folder / name for name in ("m.gguf", "text.txt", "imatrix.gguf"))
    assert run_process("convert", smollm2, "--quantize", "F16", "-o", source).returncode == 0
    text.write_text(inspect.getdoc(difflib.Differ) + inspect.getdoc(difflib.SequenceMatcher))
    flags = ["-m", source, "-f", text, "-o", matrix, "-c", "256", "--chunks", "3", "-t", "1"]
    subprocess.run(["llama-imatrix", *flags], check=True, capture_output=True)
    return source, matrix


@pytest.mark.slow
@pytest.mark.parametrize("type_name", blocks.GRIDDED)
def test_smollm2_in_an_iq_type(cli, with_importance, tmp_path, type_name):
    """Only its `ffn_down` has rows that divide into these blocks."""
    pytest.importorskip("llama_cpp", reason="needs the peers extra")
    (source, matrix), text = with_importance, inspect.getdoc(decimal) + inspect.getdoc(heapq)
    path = quantized(source, "Q8_0", "--imatrix", matrix, "--tensor-type", f"ffn_down={type_name}")
    (tmp_path / "text.txt").write_text(text)
    ours = cli("perplexity", path, "--input", tmp_path / "text.txt", "--kl", "--json").json
    theirs, report = llama_cpp_kl(path, text, ours["window"]), cli("inspect", path, "--json").json
    print(f"mean KL: {ours['mean_kl']:.5f}; llama.cpp's: {theirs:.5f}")
    assert report["tensor_types"][type_name]["tensors"] == 30
    assert 0 < ours["mean_kl"] < 1.25 * theirs
    assert report["memory"]["weights_bytes"] < path.stat().st_size
