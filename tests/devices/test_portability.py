"""Devices that we do not have: their limits imposed on ours."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
import table
from support import FORMATS, buffer_sizes, device, host, joined, normal

import clopt
from clopt._devices import arrays, compiler, opencl
from clopt._devices import profile as profiles
from clopt._devices.profile import VENDORS, Profile
from clopt._known_answers import FAMILIES, fault_in

PROFILES = VENDORS | {"minimum": Profile(max_group=1, max_buffer=2**20, local_memory=1024)}


@pytest.mark.parametrize(
    "vendor",
    [v if v == "amd" else pytest.param(v, marks=pytest.mark.slow) for v in PROFILES],
)
def test_known_answers_within_a_vendors_limits(impose, monkeypatch, vendor):
    profile = (imposed := opencl.device_of(impose(PROFILES[vendor]))).profile
    real = compiler.kernel

    def counted(program, name):  # PoCL takes more than it says, so passing proves nothing.
        kernel = real(program, name)
        assert kernel.num_args <= profile.max_arguments
        return kernel

    monkeypatch.setattr(compiler, "kernel", counted)
    for name, family in FAMILIES.items():
        if name != "float64" or profile.fp64:
            assert fault_in(family(imposed)) is None, name


@pytest.mark.parametrize("format_name", ["float32", "bfloat16-24"])
def test_tensors_larger_than_the_largest_buffer(impose, monkeypatch, format_name):
    dtype, storage = FORMATS[format_name]

    def trained(**limits):
        impose(uses_host_memory=False, **limits)
        params = table.weights([(300_001,), (70_000,), (5,)], dtype)
        optimizer = table.train(
            "AdamW", params, {"lr": 0.05, "ema_decay": 0.5} | storage, range(2, 4)
        )
        optimizer.load_state_dict(optimizer.state_dict())
        table.train("AdamW", params, {"lr": 0.05}, [4], optimizer)
        (logits,) = normal([(100, 1001)])
        clopt.cross_entropy(logits, np.arange(100), grad=logits)
        decoded = optimizer.state_dict(portable=True)["state"][0]["exp_avg"]
        return joined([*params, *optimizer.ema(), logits, decoded])

    wanted = trained()
    sizes = buffer_sizes(monkeypatch)
    np.testing.assert_array_equal(trained(max_buffer=2**18), wanted)
    assert 2**17 <= max(sizes) <= 2**18


@pytest.fixture
def launched(monkeypatch):
    """Each kernel that is enqueued, with its group's size."""
    found, real = [], cl.enqueue_nd_range_kernel

    def enqueue(queue, kernel, size, group):
        found.append((kernel, group[0]))
        return real(queue, kernel, size, group)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    return found


def local_memory(kernel):
    info = cl.kernel_work_group_info.LOCAL_MEM_SIZE
    return kernel.get_work_group_info(info, clopt.default_queue().device)


@pytest.mark.parametrize("name", ["LAMB", "LARS", "Adafactor"])
def test_float64_sums_fit_nvidias_local_memory(impose, launched, name):
    impose(VENDORS["nvidia"])
    params, options = clopt.to_device(table.weights(dtype="float64")), table.options_of(name)
    table.train(name, params, options)
    wanted = table.reference(name, options, dtype="float64")
    np.testing.assert_allclose(joined(params), joined(wanted), atol=1e-12)
    assert 32768 <= max(local_memory(kernel) for kernel, _ in launched) <= 49152


@pytest.mark.parametrize("limit", ["registers", "local memory"])
def test_groups_shrink_to_what_the_built_kernel_allows(impose, monkeypatch, launched, limit):
    impose(Profile(max_buffer=2**24 + len(limit)))  # A queue of its own has no plans yet.
    real, info = cl.Kernel.get_work_group_info, cl.kernel_work_group_info

    def report(kernel, what, device):
        if limit == "registers":
            return 32 if what == info.WORK_GROUP_SIZE else real(kernel, what, device)
        large = real(kernel, info.COMPILE_WORK_GROUP_SIZE, device)[0] > 32
        return 2**40 * large if what == info.LOCAL_MEM_SIZE else 1024

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", report)
    monkeypatch.setattr(profiles, "is_nvidia", lambda _: False)
    for name in ("narrow state", "per-tensor norms", "cross-entropy", "pointwise losses"):
        assert fault_in(FAMILIES[name](arrays.device_for(()))) is None, name
    assert max(group for _, group in launched) == 32


def test_a_kernel_that_fits_no_group_is_refused(impose):
    impose(Profile(local_memory=0))
    optimizer = clopt.SGD([p := device([1])], max_grad_norm=1)
    assert optimizer.step([device([0.5])]).grad_norm == 0.5  # One work-item shares nothing.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(clopt.DeviceError, match="no room"):
        patch.setattr(opencl, "fits", lambda *_: False)
        clopt.Adam([p]).step([device([1])])
    assert host(p) == pytest.approx(0.9995)


def test_a_real_nvidia_gpu_has_the_vendors_profile():
    real = profiles.profile_of(clopt.default_queue().device)
    if not real.unrolls:
        pytest.skip("needs an NVIDIA GPU")
    sizes = {"max_buffer": 2**33, "max_arguments": 544, "compute_units": 128}
    assert replace(real, **sizes) == VENDORS["nvidia"]
