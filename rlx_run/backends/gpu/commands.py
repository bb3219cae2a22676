"""Pipelines and bind groups, made once, and the recording of a step from them."""

import math
from collections.abc import Mapping

import wgpu

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.lowering import Dispatch, Result
from rlx_run.backends.gpu.weights import TILE_ROWS

MOST_UNTILED_TOKENS = 8
TILED_AT_ONCE = 6  # dispatches in a submission: a driver resets a GPU that is busy for seconds
UNTILED_ROWS, TILE_TOKENS = 4, 64  # that a workgroup of matmul.wgsl takes


class Command:
    def __init__(
        self, device: Device, dispatch: Dispatch, places: Mapping[Result, Buffer], step: Buffer
    ) -> None:
        self._device, self._dispatch = device, dispatch
        bound = {"step": step} | dispatch.reads | dispatch.writes
        self._buffers = [places[x] if isinstance(x, Result) else x for x in bound.values()]
        written = {name: name in dispatch.writes for name in bound}
        self._pipelines = [
            device.pipeline(dispatch.shader, written, dispatch.settings | {"is_tiled": is_tiled})
            for is_tiled in ((False, True) if dispatch.shader == "matmul" else (False,))
        ]
        self.bind()

    def bind(self) -> None:
        entries = [
            {"binding": number, "resource": {"buffer": buffer.raw}}
            for number, buffer in enumerate(self._buffers)
        ]
        layout = self._pipelines[0].get_bind_group_layout(0)
        self._group = self._device.raw.create_bind_group(layout=layout, entries=entries)

    def record(self, encoder: wgpu.GPUComputePassEncoder, tokens: int, wanted: int) -> None:
        pipeline, width = self._pipelines[0], self._dispatch.width
        if not (height := wanted if self._dispatch.is_short else tokens):
            return
        if self._dispatch.shader == "matmul" and height > MOST_UNTILED_TOKENS:
            pipeline = self._pipelines[1]
            width, height = width // TILE_ROWS, math.ceil(height / TILE_TOKENS)
        elif self._dispatch.shader == "matmul":
            width //= UNTILED_ROWS
        encoder.set_pipeline(pipeline)
        encoder.set_bind_group(0, self._group)
        encoder.dispatch_workgroups(width, height)


class Recorder:
    """A recording depends only on how many tokens there are, so it can be made ahead."""

    def __init__(self, device: Device, commands: list[Command]) -> None:
        self._device, self.commands, self._generation = device, commands, device.generation
        self._ready: dict[tuple[int, int], list[wgpu.GPUCommandBuffer]] = {}

    def prepare(self, tokens: int, wanted: int) -> None:
        if self._generation != self._device.generation:
            for command in self.commands:
                command.bind()
            self._generation, self._ready = self._device.generation, {}
        if (tokens, wanted) not in self._ready:
            size = TILED_AT_ONCE if tokens > MOST_UNTILED_TOKENS else len(self.commands)
            runs = (self.commands[at : at + size] for at in range(0, len(self.commands), size))
            self._ready = {(tokens, wanted): [self._record(run, tokens, wanted) for run in runs]}

    def take(self, tokens: int, wanted: int) -> list[wgpu.GPUCommandBuffer]:
        self.prepare(tokens, wanted)
        return self._ready.pop((tokens, wanted))

    def _record(self, commands: list[Command], tokens: int, wanted: int) -> wgpu.GPUCommandBuffer:
        encoder = self._device.raw.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for command in commands:
            command.record(compute, tokens, wanted)
        compute.end()
        return encoder.finish()
