"""Pipelines and bind groups, made once, and the recording of a step from them."""

from collections.abc import Mapping

import wgpu

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.dispatch import FEW_TOKENS, Dispatch, Result, StepSize

TILED_AT_ONCE = 6  # dispatches in a submission: a driver resets a GPU that is busy for seconds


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
        return self._dispatch.workgroups(size) is not None

    def record(self, encoder: wgpu.GPUComputePassEncoder, size: StepSize) -> None:
        if groups := self._dispatch.workgroups(size):
            encoder.set_pipeline(self._pipelines[groups.is_tiled])
            encoder.set_bind_group(0, self._group)
            encoder.dispatch_workgroups(groups.x, groups.y, groups.z)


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
