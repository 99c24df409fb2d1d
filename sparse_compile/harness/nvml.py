"""What the driver reports about the GPU. Where NVML cannot say, the answer is None and the record says so."""

import functools
from typing import Any, NamedTuple

import pynvml
import torch

_SLOWDOWNS = (
    pynvml.nvmlClocksThrottleReasonHwSlowdown
    | pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
)


class Reading(NamedTuple):
    clock: int | None  # MHz
    throttled: bool
    processes: int | None
    at_top_clock: bool = False


@functools.cache
def _gpu() -> Any:
    pynvml.nvmlInit()
    # NVML's indices ignore CUDA_VISIBLE_DEVICES.
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


@functools.cache
def _top_clock() -> int:
    return pynvml.nvmlDeviceGetMaxClockInfo(_gpu(), pynvml.NVML_CLOCK_SM)


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return None


def read() -> Reading:
    try:
        return Reading(
            clock := pynvml.nvmlDeviceGetClockInfo(_gpu(), pynvml.NVML_CLOCK_SM),
            bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(_gpu()) & _SLOWDOWNS),
            len(pynvml.nvmlDeviceGetComputeRunningProcesses(_gpu())),
            clock > 0.97 * _top_clock(),
        )
    except pynvml.NVMLError:
        return Reading(None, False, None)
