"""The options that say which model is loaded, and how. Each can be set by an RLX_ variable."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

from rlx_run.errors import Message, UsageError
from rlx_run.options import types
from rlx_run.options.base import Options, options_in
from rlx_run.options.types import FLAG, SIZE, choice, integer, number, path

model = options_in("Model", has_variable=True)
per_model = partial(model, is_per_model=True)
resources = options_in("Speed and memory", has_variable=True)


class WeightsOptions(Options):
    weights: str | None = model(
        None,
        path("MODEL"),
        "A file, a folder, an alias, or a Hugging Face owner/name[@revision][:TYPE].",
        "--model", "-w", "-m",
        may_name_file=True,
    )  # fmt: skip

    def required_weights(self) -> str:
        if self.weights is None:
            raise UsageError(
                Message(
                    "no model was given; name a file, a folder or an owner/name as the first "
                    "argument, or with {weights}"
                )
            )
        return self.weights


class SourceOptions(WeightsOptions):
    """Where a model comes from."""

    tokenizer: str | None = per_model(
        None,
        path(),
        "Use this tokenizer: a .json, .model or .bin file, a GGUF or a folder.",
        may_name_file=True,
    )
    config: Any = per_model(
        None, types.CONFIG, "Use this config.json in place of the model's own.", may_name_file=True
    )
    format: str | None = per_model(
        None, choice("gguf", "safetensors", "llama2c"), "Read the weights as this format."
    )


class WeightTypeOptions(SourceOptions):
    quantize: str | None = per_model(
        None,
        choice("F16", "BF16", "Q8_0", "Q4_0", "Q1_0", "Q2_0"),
        "Convert the weight matrices to this type.",
    )


class SpeculationOptions(Options):
    """Of a model, which then loads its drafter, and of each request."""

    speculate: bool = resources(
        True, FLAG, "Check several draft tokens in a step.", has_variable=False
    )


class ModelOptions(SpeculationOptions, WeightTypeOptions):
    """How a model is loaded and run."""

    packed: bool = model(True, FLAG, "Keep the weights as stored, or expand them to F32.")
    max_seq: int | None = model(
        None, integer(1, 2**31 - 1), "The context size in tokens; by default, the model's.", "-c"
    )
    lora: tuple[types.Lora, ...] = per_model(
        (), types.LORAS, "Apply a LoRA adapter: a GGUF or a PEFT folder. May be repeated."
    )
    mmproj: str | None = per_model(
        None,
        path(),
        "The image encoder of a GGUF; by default, the one beside it.",
        may_name_file=True,
    )
    device: tuple[str, ...] = resources(
        ("cpu",), types.DEVICES, "cpu, gpu, auto, reference, or a list to try."
    )
    threads: int | None = resources(
        None, integer(1, 1024), "Threads to use; by default, one for each fast core.", "-t"
    )
    prefill_chunk: int = resources(256, integer(1), "The most tokens in one step.")
    max_memory_gb: float | None = resources(
        None, number(0, 1e6, above=True), "A memory budget. Weights past it stay in their file."
    )
    kv_cache_size: int | None = resources(None, SIZE, "The most memory for the KV cache.")
    kv_type: str = resources("f16", choice("f16", "q8"), "q8 is faster in long contexts.")
    cache_dir: str | None = resources(
        None,
        path("FOLDER"),
        "Keep computed prompts here, for later runs to reuse.",
        names_file=True,
    )
    cache_size: int | None = resources(None, SIZE, "The size of --cache-dir; by default, 2GB.")
    draft_weights: str | None = resources(
        None,
        path("MODEL"),
        "A smaller model of the same family, or an mtp file, which speeds up replies.",
        may_name_file=True,
        is_per_model=True,
    )

    def for_pictures(self) -> Self:
        """Only the CPU runs them, so it is taken wherever it is one of the choices."""
        may_use_cpu = "auto" in self.device or ("gpu" in self.device and "cpu" in self.device)
        return replace(self, device=("cpu",)) if may_use_cpu else self
