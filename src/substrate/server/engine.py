"""Starts an engine's process, and is what runs in it."""

import asyncio
import contextlib
import gc
import os
import socket
import sys

import uvloop

from substrate.backends.contract import Device
from substrate.backends.cpu.device import CpuDevice
from substrate.core.errors import Failure, SetupError
from substrate.core.faults import log_fault, log_to_standard_error
from substrate.core.heap import keep_large_blocks_off_the_heap
from substrate.core.machine import one_for_each_core, parse_cores
from substrate.engine import protocol
from substrate.engine.engine import Engine
from substrate.engine.process import DeviceSpec, Started
from substrate.ipc.channel import Channel, join_parent, start_child


def launch(device: DeviceSpec, speculates: bool) -> Started:
    return start_child("substrate.server.engine", device.name, str(device.threads), str(int(speculates)))


def open_device(spec: DeviceSpec) -> tuple[Device, protocol.Hardware]:
    if not spec.is_gpu:
        _, _, cores = spec.name.partition(":")
        name = f"{spec.threads} threads" + f" of cores {cores}" * bool(cores)
        pins = one_for_each_core(parse_cores(cores)) if cores else []
        # With cores to spare, Linux knows better which are free.
        return CpuDevice(spec.threads, pins if len(pins) == spec.threads else ()), protocol.Hardware(name)
    try:
        from substrate.backends.cuda import device, gpu
    except ModuleNotFoundError as error:
        advice = 'install the project with `pip install ".[server,cuda]"`'
        raise SetupError(f"--device cuda needs {error.name}; {advice}") from error
    own = gpu.the_gpu()
    return device.CudaDevice(), protocol.Hardware(own.name, own.capability, own.free_bytes())


async def _serve(end: socket.socket, spec: DeviceSpec, speculates: bool) -> None:
    try:
        device, hardware = open_device(spec)
    except SetupError as error:
        channel = Channel[protocol.Done, object](end, object, lambda _: None, (closed := asyncio.Event()).set)
        channel.send(protocol.Done(0, None, Failure.of(error)))
        await closed.wait()
        return
    with contextlib.closing(device):
        asyncio.get_running_loop().set_exception_handler(lambda _, context: _die(context.get("exception")))
        await Engine(end, device, hardware, speculates).run()


def _die(fault: BaseException | None) -> None:
    """Its state may be wrong now, and a new engine is soon there."""
    if fault:
        log_fault("the engine failed", fault)
        os._exit(1)


def _main(name: str, threads: str, speculates: str) -> None:
    end = join_parent()
    if cores := name.partition(":")[2]:  # before any thread starts, so that all of them stay there
        os.sched_setaffinity(0, parse_cores(cores))
    log_to_standard_error()
    sys.setswitchinterval(0.0005)  # the longest that a thread with the GIL keeps the device waiting
    keep_large_blocks_off_the_heap()
    gc.freeze()
    gc.set_threshold(5000, 10, 1000)
    try:
        uvloop.run(_serve(end, DeviceSpec(name, int(threads)), bool(int(speculates))))
    except Exception as fault:
        _die(fault)


if __name__ == "__main__":
    _main(*sys.argv[1:])
