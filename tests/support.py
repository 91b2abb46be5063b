"""Small helpers that several test files share."""

import linecache
import os
import socket
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest

import clopt
from clopt._arrays import _on_host
from clopt._devices import driver

ROOT = Path(__file__).parent.parent
_SOURCE = str(Path(clopt.__file__).parent) + os.sep
BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = ["float32", "float64", "float16", "bfloat16"]

# For each way to store a model: the weights' dtype, and the optimizer's keywords.
FORMATS = {
    "float32": ("float32", {}),
    "float64": ("float64", {}),
    "bfloat16-32": ("bfloat16", {"state_dtype": "bfloat16"}),
    "float16-32": ("float16", {}),
    "float16-24": ("float16", {"master_bits": 24, "state_dtype": "float16"}),
    "bfloat16-24": ("bfloat16", {"master_bits": 24, "state_dtype": "int8"}),
    "bfloat16-16": (
        "bfloat16",
        {"master_bits": 16, "stochastic_rounding": True, "state_dtype": "int8", "seed": 5},
    ),
}
THREE_BYTES = {"master_bits": 16, "stochastic_rounding": True, "state_dtype": "int4"}
EVERY_FORMAT = FORMATS | {"int4": ("bfloat16", THREE_BYTES)}


_contexts = []  # Intel's runtime voids a context that only its queues refer to.


def queue_in_another_context():
    _contexts.append(cl.Context([clopt.default_queue().device]))
    return cl.CommandQueue(_contexts[-1])


def can_offload():
    """It takes a CPU's driver, or a device that was named."""
    has_cpu = any(each.type & cl.device_type.CPU for each in driver.devices().values())
    return has_cpu or bool(os.environ.get("PYOPENCL_CTX"))


def counted(monkeypatch, owner, name):
    real, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), real(*a, **k))[1])
    return calls


def buffer_sizes(monkeypatch):
    """Of those that are made from now on."""
    sizes, real = [], cl.Buffer
    monkeypatch.setattr(cl, "Buffer", lambda *a, **k: sizes.append((b := real(*a, **k)).size) or b)
    return sizes


def device(values, dtype="float32"):
    return clopt.to_device(np.asarray(values, dtype))


def host(array):
    """A float64 copy of an array of either kind and any layout."""
    return _on_host(array).astype(np.float64) if array.size else np.zeros(array.shape)


def bits(array):
    return _on_host(array).tobytes() if array.size else b""


def normal(shapes, seed=0, dtype="float32", scale=1.0):
    rng = np.random.default_rng(seed)
    return [np.asarray(scale * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def joined(arrays):
    return np.concatenate([host(array).ravel() for array in arrays])


def frozen(value):
    """A state dict in a form that == compares to the bit."""
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value


def own_rule(folder, template, hyperparameters=(), **declared):
    (path := folder / "own.cl.j2").write_text(template)
    declared["hyperparameters"] = {"lr": clopt.Hyper(0.1), **dict(hyperparameters)}
    return type("_Own", (clopt.Optimizer,), {"template": path, **declared})


def environment(**changes):
    paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    merged = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, cwd=None, check=True, **variables):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def torchrun(script, *arguments, ranks=2):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    where = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    local = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return python("-m", "torch.distributed.run", *where, script, *arguments, **local)


def mpiexec(ranks, script, *arguments):
    """The launcher of the mpich wheel, kept to this machine."""
    launcher = Path(sys.executable).with_name("mpiexec")
    if not launcher.exists():
        pytest.skip("needs the mpich package")
    where = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", ranks]
    transport = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return run(launcher, *where, sys.executable, "-m", "mpi4py", script, *arguments, **transport)


def interrupted(call, line, error=KeyboardInterrupt):
    """Raise in place of the n-th line of clopt that the call runs. Returns how many it ran."""
    ran = 0

    def trace(frame, event, _):
        nonlocal ran
        if not frame.f_code.co_filename.startswith(_SOURCE):
            return None
        # A `with` line also runs just before its lock is released, where Python takes no signal.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "line" and not text.lstrip().startswith("with ") and (ran := ran + 1) == line:
            raise error
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except error:
        assert ran == line
    finally:
        sys.settrace(before)
    return ran
