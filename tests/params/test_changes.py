"""Arrays that change in place, and optimizers that grow."""

import numpy as np
import pytest
from support import device, host, interrupted

import clopt

pytestmark = pytest.mark.filterwarnings("ignore:Setting the .* on a NumPy array:DeprecationWarning")


def stepped():
    p, g = np.zeros((2, 2), np.float32), np.float32([[0, 1], [0, 0]])
    (optimizer := clopt.SGD({"w": p}, 1.0, momentum=1.0)).step([g])
    return p, g, optimizer


def test_other_strides_are_followed():
    p, g, optimizer = stepped()
    p.strides = p.strides[::-1]
    optimizer.step([g])
    assert p.tolist() == [[0, -2], [-1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.setflags(write=False), "read-only"),
        (lambda p: setattr(p, "dtype", np.int32), "int32"),
        (lambda p: setattr(p, "shape", 4), "changed its shape"),
        (lambda p: p.resize(10**6, refcheck=False), "changed its shape"),
    ],
)
def test_what_cannot_be_followed_is_refused(change, message):
    p, g, optimizer = stepped()
    change(p)
    before = p.tobytes()
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=rf"params\['w'\].*{message}"):
            optimizer.step([g])
    assert (p.tobytes(), optimizer.steps) == (before, 1)


def test_a_weight_that_numpy_has_moved_is_followed():
    p, g, optimizer = stepped()
    p.resize(10**6, refcheck=False)
    p.resize((2, 2), refcheck=False)
    optimizer.step([g])
    assert p.tolist() == [[0, -3], [0, 0]]


@pytest.mark.parametrize("packed", [False, True])
def test_device_arrays_that_swap_their_memory_are_followed(packed):
    values = [np.float32([x]) for x in (0, 100, 1, 10)]
    p, other, g, other_g = clopt.to_device(values) if packed else map(device, values)
    (optimizer := clopt.SGD([p], 1.0)).step([g])
    for a, b in ((p, other), (g, other_g)):
        a.base_data, b.base_data, a.offset, b.offset = b.base_data, a.base_data, b.offset, a.offset
        optimizer.step([g])
    assert (host(p), host(other)) == (89, -1)


def rows_of_one_array(count):
    optimizer = clopt.SGD(list(np.ones((count, 4), np.float32)))
    optimizer.step(list(np.ones((count, 4), np.float32)))


def one_group_at_a_time(count):
    optimizer = clopt.SGD([np.ones(4, np.float32)])
    for row in np.ones((count, 4), np.float32):
        optimizer.add_param_group({"params": [row]})


@pytest.mark.parametrize("work", [rows_of_one_array, one_group_at_a_time])
def test_work_grows_with_the_tensors_and_no_faster(work):
    work(1)
    few, many = (interrupted(lambda count=count: work(count), -1) for count in (40, 400))
    assert many < 11 * few  # lines of Python


def test_many_subsets_in_turn_are_each_planned_once(monkeypatch):
    params, grads = ([np.ones(4, np.float32) for _ in range(40)] for _ in range(2))
    optimizer = clopt.SGD(params, 1.0)
    for again in (False, True):
        if again:
            monkeypatch.setattr("clopt._launch.cache.planned", None)
        for left_out in range(40):
            optimizer.step([None if k == left_out else g for k, g in enumerate(grads)])
    assert (np.array(params) == 1 - 2 * 39).all()
