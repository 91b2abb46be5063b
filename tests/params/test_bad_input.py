"""Bad input gets an error that names it, and changes nothing."""

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import Array
from support import device, frozen, joined, queue_in_another_context

import clopt


def ones(*shape, dtype="float32"):
    return np.ones(shape or 4, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def elsewhere():
    queue = queue_in_another_context()
    return clopt.to_device(ones(), queue)


def raw_array(flags=cl.mem_flags.READ_WRITE, offset=0):
    queue = clopt.default_queue()
    return Array(queue, 4, "float32", data=cl.Buffer(queue.context, flags, 20), offset=offset)


PARAMS = {
    "empty": (list, ValueError, "empty"),
    "lone": (ones, TypeError, "in a list"),
    "list": (lambda: {"w": [1.0]}, TypeError, r"params\['w'\] is a list"),
    "integers": (lambda: [ones(dtype="int32")], TypeError, r"params\[0\] has dtype int32"),
    "swapped": (lambda: [ones(dtype=">f4")], TypeError, "dtype"),
    "read-only": (lambda: {"w": read_only(ones())}, ValueError, "'w'.*read-only"),
    "read-only buffer": (lambda: [raw_array(cl.mem_flags.READ_ONLY)], ValueError, "read-only"),
    "beyond its buffer": (lambda: [raw_array(offset=8)], ValueError, "outside"),
    "unaligned": (lambda: [raw_array(offset=2)], ValueError, "aligned"),
    "gaps": (lambda: [ones(8)[::2]], ValueError, "gaps"),
    "device gaps": (lambda: [device(ones(4, 4))[:, :2]], ValueError, "gaps"),
    "twice": (lambda: dict.fromkeys("ab", ones()), ValueError, "'a'.*'b'.*overlap"),
    "views": (lambda: [(x := device(ones(8)))[:5], x[4:]], ValueError, r"\[0\].*\[1\].*overlap"),
    "contexts": (lambda: [device(ones()), elsewhere()], ValueError, r"params\[1\].*context"),
    "names": (lambda: [{"params": {"w": ones()}} for _ in "ab"], ValueError, "named 'w'"),
    "group": (lambda: [{"lr": 1}], TypeError, '"params"'),
    "group option": (lambda: [{"params": [ones()], "l_r": 1}], TypeError, "did you mean 'lr'"),
    "global option": (lambda: [{"params": [ones()], "seed": 1}], ValueError, "whole optimizer"),
}


@pytest.mark.parametrize("case", PARAMS)
def test_bad_params(case):
    make, kind, message = PARAMS[case]
    with pytest.raises(kind, match=message):
        clopt.Adam(make())


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"lr": float("inf")}, ValueError),
        ({"lr": "0.1"}, TypeError),
        ({"lr": lambda step: -1}, ValueError),
        ({"betas": 0.9}, TypeError),
        ({"betas": (0.9,)}, ValueError),
        ({"amsgrad": "no"}, TypeError),
        ({"fused": True}, TypeError),
        ({"max_grad_norm": 0}, ValueError),
        ({"scaler": 1024}, TypeError),
        ({"ema_decay": 1.5}, ValueError),
        ({"missing_grad": "zero"}, ValueError),
        ({"master_bits": 20}, ValueError),
        ({"stochastic_rounding": True}, ValueError),
        ({"state_dtype": "int3"}, ValueError),
        ({"seed": 0.5}, TypeError),
        ({"queue": "gpu"}, TypeError),
    ],
)
def test_bad_options(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        clopt.Adam([ones()], **options)


def test_a_required_rate():
    with pytest.raises(TypeError, match="lr"):
        clopt.LARS([ones()])


GRADS = {
    "count": (lambda p: [ones()], ValueError, "1 gradients for 2"),
    "lone": (lambda p: ones(2, 4), TypeError, "in a list"),
    "name": (lambda p: {"a": ones(), "c": ones()}, ValueError, "'c'"),
    "shape": (lambda p: [ones(), ones(2, 2)], ValueError, r"grads\['b'\].*\(2, 2\).*\(4,\)"),
    "dtype": (lambda p: [ones(), ones(dtype="int64")], TypeError, r"grads\['b'\].*int64"),
    "context": (lambda p: [ones(), elsewhere()], ValueError, r"grads\['b'\].*context"),
    "a weight": (lambda p: [ones(), p["a"]], ValueError, r"params\['a'\].*grads\['b'\]"),
    "missing": (lambda p: {"a": ones()}, ValueError, r"params\['b'\] has no gradient"),
    "read-only": (lambda p: [ones(), read_only(ones())], ValueError, "read-only"),
}


@pytest.mark.parametrize("case", GRADS)
def test_bad_gradients_change_nothing(case):
    params = clopt.to_device({"a": ones(), "b": ones()})
    optimizer = clopt.Adam(params, missing_grad="error")
    optimizer.step([ones(), ones()])
    before = joined(params.values()).tolist(), frozen(optimizer.state_dict())
    make, kind, message = GRADS[case]
    with pytest.raises(kind, match=message):
        optimizer.step(make(params), zero_grads=True)
    assert (joined(params.values()).tolist(), frozen(optimizer.state_dict())) == before


def test_bad_edits_change_nothing():
    optimizer = clopt.SGD([p := ones()], 0.5)
    with pytest.raises(ValueError, match="lr"):
        optimizer.lr = -1
    with pytest.raises(ValueError, match="overlap"):
        optimizer.add_param_group({"params": [p[1:]]})
    with pytest.raises(ValueError, match="grad_scale"):
        optimizer.step([ones()], grad_scale=float("nan"))
    group = optimizer.param_groups[0]
    for name, bad in (("momentum", -1), ("params", [ones()])):
        good, group[name] = group[name], bad
        with pytest.raises(ValueError, match=name):
            optimizer.step([ones()])
        group[name] = good
    optimizer.step([ones()])
    assert (p.tolist(), optimizer.steps, len(optimizer.param_groups)) == ([0.5] * 4, 1, 1)


def test_float64_on_a_device_without_it(impose):
    impose(fp64=False)
    with pytest.raises(TypeError, match=r"params\[0\] is float64.*float32"):
        clopt.SGD([ones(dtype="float64")])
    with pytest.raises(TypeError, match=r"grads\[0\] is float64"):
        clopt.SGD([ones()]).step([ones(dtype="float64")])


def test_master_bits_without_a_narrow_weight_warn():
    with pytest.warns(UserWarning, match="16-bit weights"):
        optimizer = clopt.SGD([p := np.ones(1, np.float32)], 0.25, master_bits=24)
    optimizer.step([p.copy()])
    assert p == 0.75
