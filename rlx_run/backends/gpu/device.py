"""A WebGPU device: its buffers, its shaders, and what its failures mean."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import minijinja
import numpy as np
import wgpu
from numpy.typing import NDArray

from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import Message, ModelLostError, RlxError
from rlx_run.files import read_text

SHADERS = Path(__file__).with_name("shaders")
LARGEST_BUFFER = 1 << 31  # shaders count bytes in 32 bits


class Device:
    def __init__(self) -> None:
        """Takes the most powerful adapter, which may be one in software."""
        from wgpu.backends.wgpu_native.extras import set_instance_extras

        with suppress(RuntimeError):  # which says that the application has set wgpu up already
            set_instance_extras(backends=["Primary"])  # OpenGL would look for a display
        try:
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
            self.raw = adapter.request_device_sync()  # with the adapter's own limits
        except (RuntimeError, ValueError):
            raise RlxError(
                "no GPU was found; it needs a driver for Vulkan, Metal or DirectX 12"
            ) from None
        self.name, kind = adapter.info["device"], adapter.info["adapter_type"]
        self.is_software, self.has_own_memory = kind == "CPU", kind == "DiscreteGPU"
        limits = (self.raw.limits[f"max-{x}-size"] for x in ("buffer", "storage-buffer-binding"))
        self.largest_buffer = min(LARGEST_BUFFER, *limits) // 256 * 256
        self.generation = 0  # rises when a buffer has moved, and bindings to it are stale
        self._process = os.getpid()
        self._pipelines: dict[str, wgpu.GPUComputePipeline] = {}
        self._templates = minijinja.Environment(
            loader=lambda name: read_text(SHADERS / name) + "\n",
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined_behavior="strict",
            finalizer=lambda value: str(value).lower() if isinstance(value, bool) else value,
        )

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise RlxError("a GPU cannot be used across a fork; load the model in this process")
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            why = str(error).strip().splitlines()[-1].strip()
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in why.lower():
                raise RlxError(
                    Message(
                        "{} has too little memory; try a smaller model or {kv_cache_size}, or "
                        "{device} cpu",
                        self.name,
                    )
                ) from error
            raise ModelLostError(
                f"{self.name} was lost, or failed ({why}); load the model again, or use the cpu"
            ) from error

    @contextmanager
    def copying(self) -> Iterator[Callable[[wgpu.GPUBuffer, int, wgpu.GPUBuffer, int, int], None]]:
        """Gives a function of a source, its offset, a target, its offset and a size."""
        encoder = self.raw.create_command_encoder()
        yield encoder.copy_buffer_to_buffer
        self.raw.queue.submit([encoder.finish()])

    def pipeline(
        self, shader: str, bound: Mapping[str, bool], settings: Mapping[str, Any]
    ) -> wgpu.GPUComputePipeline:
        """`bound` names the buffers in order, and says of each whether it is written."""

        def bind(name: str) -> str:
            access = "read_write" if bound[name] else "read"
            return f"@group(0) @binding({list(bound).index(name)}) var<storage, {access}> {name}:"

        context = {"bind": bind, "bound": list(bound), "page_tokens": PAGE_TOKENS, **settings}
        names = ("step", shader)
        code = "".join(self._templates.render_template(f"{n}.wgsl", **context) for n in names)
        if code not in self._pipelines:  # layers of one shape share it
            kinds = ("storage" if written else "read-only-storage" for written in bound.values())
            entries = [
                {"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for i, kind in enumerate(kinds)
            ]
            layouts = [self.raw.create_bind_group_layout(entries=entries)]
            layout = self.raw.create_pipeline_layout(bind_group_layouts=layouts)
            try:
                compute = {
                    "module": self.raw.create_shader_module(code=code),
                    "entry_point": "main",
                }
                self._pipelines[code] = self.raw.create_compute_pipeline(
                    layout=layout, compute=compute
                )
            except wgpu.GPUError as error:
                why = " ".join(str(error).split())
                raise RlxError(f"{self.name} cannot compile {shader}.wgsl: {why:.600}") from error
        return self._pipelines[code]


class Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self.raw = self._allocate(size)

    @classmethod
    def holding(cls, device: Device, values: NDArray[Any]) -> "Buffer":
        (buffer := cls(device, values.nbytes)).write(0, values)
        return buffer

    def write(self, offset: int, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).ravel().view(np.uint8)
        whole_words = np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
        self._device.raw.queue.write_buffer(self.raw, offset, whole_words)

    def read(self, offset: int, size: int) -> Bytes:
        """Waits for all the work that has been submitted."""
        data = self._device.raw.queue.read_buffer(self.raw, offset, max(size, 4))
        return np.frombuffer(data, np.uint8)[:size]

    def grow(self, size: int) -> None:
        """To at least that size, with its content."""
        if size > (old := self.raw).size:
            new = self._allocate(size)
            with self._device.copying() as copy:
                copy(old, 0, new, 0, old.size)
            self._device.generation += 1
            self.raw = new
            self.read(0, 0)
            old.destroy()  # or bindings would keep it until all the others had grown too

    def _allocate(self, size: int) -> wgpu.GPUBuffer:
        device, size = self._device, size + -size % 16 or 16
        if size > device.largest_buffer:
            raise RlxError(
                Message(
                    "{} takes buffers of {:,} bytes, and this needs {:,}; use {device} cpu",
                    device.name,
                    device.largest_buffer,
                    size,
                )
            )
        return device.raw.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
