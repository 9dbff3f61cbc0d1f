"""A stand-in for NVIDIA's management library, under the real `pynvml`, with the C interface that NVML documents."""

import ctypes
from dataclasses import dataclass, field

import pynvml

SUCCESS, UNINITIALIZED, NOT_SUPPORTED, NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST = 0, 1, 3, 6, 9, 15
_SM_CLOCK, _MEMORY_CLOCK = 1, 2


@dataclass
class Gpu:
    """In NVML's units. `errors` gives the code with which a figure is refused."""

    uuid: str
    utilization: int = 97
    milliwatts: int = 612_400
    celsius: int = 64
    sm_mhz: int = 1980
    memory_mhz: int = 2619
    used_bytes: int = 41 * 2**30
    clock_reasons: int = 0x4  # At its power cap.
    errors: dict = field(default_factory=dict)
    samples: int = 0


class Library:
    """Functions return a code, and write their result through a pointer. `lacks` names those of another driver."""

    def __init__(self, gpus, *, lacks=(), start=SUCCESS):
        self.gpus, self.users = gpus, 0
        self._lacks, self._start = lacks, start

    def install(self, set_attribute=setattr):
        set_attribute(pynvml, "nvmlLib", self)
        set_attribute(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def __getattribute__(self, name):
        if name.startswith("nvml") and name in self._lacks:
            raise AttributeError(name)
        return super().__getattribute__(name)

    def nvmlInitWithFlags(self, flags):
        self.users += self._start == SUCCESS
        return self._start

    def nvmlShutdown(self):
        self.users -= 1
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.gpus)
        return SUCCESS if self.users else UNINITIALIZED

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        uuids = [gpu.uuid.encode() for gpu in self.gpus]
        if uuid.value not in uuids:
            return NOT_FOUND
        ctypes.c_void_p.from_buffer(handle._obj).value = uuids.index(uuid.value) + 1
        return SUCCESS if self.users else UNINITIALIZED

    def _index(self, handle):
        return ctypes.c_void_p.from_buffer(handle).value - 1

    def _answer(self, handle, figure, result, member="value"):
        gpu = self.gpus[self._index(handle)]
        code = gpu.errors.get(figure, SUCCESS) if self.users else UNINITIALIZED
        if code == SUCCESS:
            setattr(result._obj, member, self._index(handle) if figure == "index" else getattr(gpu, figure))
        return code

    def nvmlDeviceGetIndex(self, handle, index):
        return self._answer(handle, "index", index)

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        code = self._answer(handle, "utilization", rates, "gpu")
        self.gpus[self._index(handle)].samples += 1
        return code

    def nvmlDeviceGetPowerUsage(self, handle, power):
        return self._answer(handle, "milliwatts", power)

    def nvmlDeviceGetTemperature(self, handle, sensor, temperature):
        return self._answer(handle, "celsius", temperature)

    def nvmlDeviceGetTemperatureV(self, handle, reading):
        return self._answer(handle, "celsius", reading, "temperature")

    def nvmlDeviceGetClockInfo(self, handle, kind, clock):
        return self._answer(handle, {_SM_CLOCK: "sm_mhz", _MEMORY_CLOCK: "memory_mhz"}[kind.value], clock)

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        return self._answer(handle, "used_bytes", memory, "used")

    def nvmlDeviceGetCurrentClocksEventReasons(self, handle, reasons):
        return self._answer(handle, "clock_reasons", reasons)

    nvmlDeviceGetCurrentClocksThrottleReasons = nvmlDeviceGetCurrentClocksEventReasons
