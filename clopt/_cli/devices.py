"""List the OpenCL devices, what each supports, and which is the default."""

import argparse

import pyopencl as cl

import clopt
from clopt._devices import driver
from clopt._devices.choice import working_queue_on
from clopt._devices.profile import is_cpu, profile_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    try:
        default, failure = working_queue_on(clopt.default_queue().device).device, None
    except clopt.DeviceError as error:
        default, failure = None, error
    for key, device in driver.devices().items():
        print(f"{key}  {device.name}{'  (default)' * (device == default)}")
        for label, value in facts(device).items():
            print(f"     {label:<16}{value}")
        try:
            working_queue_on(device)
        except clopt.DeviceError as error:
            print(f"     {'does not work':<16}{str(error).splitlines()[0]}")
        print()
    if failure:
        raise failure
    print("Choose another with PYOPENCL_CTX=<platform>:<device>, as numbered above.")
    return 0


def facts(device: cl.Device) -> dict[str, str]:
    profile = profile_of(device)
    kind = "CPU" if is_cpu(device) else "GPU" if device.type & cl.device_type.GPU else "accelerator"
    return {
        "platform": f"{device.platform.name}, {' '.join(device.platform.version.split())}",
        "driver": device.driver_version,
        "kind": f"{kind}, {device.max_compute_units} compute units",
        "memory": f"{device.global_mem_size / 2**30:.1f} GiB, "
        f"at most {profile.max_buffer / 2**30:.1f} GiB in a buffer",
        "dtypes": "float32, float16, bfloat16" + ", float64" * profile.fp64,
        "NumPy arrays": "used in place" if profile.uses_host_memory else "copied in and out",
    }
