"""Pipelines and bind groups, made once, and the recording of a step from them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import wgpu

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.lowering import FEW_TOKENS, SPLITS, Dispatch, Result
from rlx_run.backends.gpu.weights import TILE_ROWS

LONG_CONTEXT = 512  # from here on, splitting attention is worth one more dispatch
TILED_AT_ONCE = 6  # dispatches in a submission: a driver resets a GPU that is busy for seconds
UNTILED_ROWS, TILE_TOKENS = 4, 64  # that a workgroup of matmul.wgsl takes


class StepSize(NamedTuple):
    """All that a recording depends on."""

    tokens: int
    wanted: int
    is_long: bool

    @property
    def splits_attention(self) -> bool:
        return self.is_long and self.tokens <= FEW_TOKENS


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

    def runs_in(self, size: StepSize) -> bool:
        is_needed = self._dispatch.shader != "merge" or size.splits_attention
        return is_needed and self._height(size) > 0

    def _height(self, size: StepSize) -> int:
        return size.wanted if self._dispatch.is_short else size.tokens

    def record(self, encoder: wgpu.GPUComputePassEncoder, size: StepSize) -> None:
        shader, pipeline = self._dispatch.shader, self._pipelines[0]
        width, height = self._dispatch.width, self._height(size)
        depth = SPLITS if shader == "attention" and size.splits_attention else 1
        if shader == "matmul" and height > FEW_TOKENS:
            pipeline = self._pipelines[1]
            width, height = width // TILE_ROWS, math.ceil(height / TILE_TOKENS)
        elif shader == "matmul":
            width //= UNTILED_ROWS
        encoder.set_pipeline(pipeline)
        encoder.set_bind_group(0, self._group)
        encoder.dispatch_workgroups(width, height, depth)


class Recorder:
    """WebGPU runs a recording only once, so the next is made while the GPU is busy."""

    def __init__(self, device: Device, commands: list[Command]) -> None:
        self._device, self._commands, self._generation = device, commands, device.generation
        self._ready: dict[StepSize, list[wgpu.GPUCommandBuffer]] = {}

    def commands(self, size: StepSize) -> list[Command]:
        return [command for command in self._commands if command.runs_in(size)]

    def prepare(self, size: StepSize) -> None:
        if self._generation != self._device.generation:
            for command in self._commands:
                command.bind()
            self._generation, self._ready = self._device.generation, {}
        if size not in self._ready:
            commands = self.commands(size)
            at_once = TILED_AT_ONCE if size.tokens > FEW_TOKENS else len(self._commands)
            runs = (commands[at : at + at_once] for at in range(0, len(commands), at_once))
            self._ready = {size: [self._record(run, size) for run in runs]}

    def take(self, size: StepSize) -> list[wgpu.GPUCommandBuffer]:
        self.prepare(size)
        return self._ready.pop(size)

    def _record(self, commands: list[Command], size: StepSize) -> wgpu.GPUCommandBuffer:
        encoder = self._device.raw.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for command in commands:
            command.record(compute, size)
        compute.end()
        return encoder.finish()
