"""Files that llama.cpp's own quantizer wrote run packed, and close to `--no-packed`."""

import ctypes
import difflib
import inspect

import pytest
from random_models import Shape, write_model

pytestmark = pytest.mark.slow  # building llama.cpp takes minutes
IN_32 = ["Q4_1", "Q5_0", "Q5_1"]
IN_256 = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0"]


def mean_kl(cli, source, recipe, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="needs the peers extra")
    settings, path = llama_cpp.llama_model_quantize_default_params(), tmp_path / "quantized.gguf"
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)) == 0
    (text := tmp_path / "text.txt").write_text(inspect.getdoc(difflib.SequenceMatcher)[:900])
    ran = cli("perplexity", "-w", path, "--input", text, "--kl", "--json")
    assert "no kernel" not in ran.err
    assert recipe.removesuffix("_M") in cli("inspect", "-w", path, "--json").json["tensor_types"]
    print(f"mean KL: {ran.json['mean_kl']:.5f}")
    return ran.json["mean_kl"]


@pytest.mark.parametrize("recipe", IN_256)
def test_a_model_256_wide(cli, tmp_path, recipe):
    source = write_model(tmp_path / "m.gguf", "F16", Shape("llama"))
    assert 0 < mean_kl(cli, source, recipe, tmp_path) < 0.02


@pytest.mark.parametrize("recipe", IN_32)
def test_smollm2(cli, smollm2, tmp_path, recipe):
    source = tmp_path / "m.gguf"
    assert cli("convert", "-w", smollm2, "--quantize", "F16", "-o", source).status == 0
    assert 0 < mean_kl(cli, source, recipe, tmp_path) < 0.005
