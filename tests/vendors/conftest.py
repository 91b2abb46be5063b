"""These tests need what `make vendors` installs. It names the folder, and then none is skipped."""

import os

import pytest

collect_ignore_glob = [] if "CLOPT_TEST_VENDORS" in os.environ else ["*"]


@pytest.fixture
def rocm(monkeypatch):
    from machines import Rocm

    with Rocm(monkeypatch) as machine:
        yield machine
    for fault in machine.hip.faults:
        raise fault
    assert machine.hip.current_card == 0


@pytest.fixture
def xpu(monkeypatch):
    from machines import Xpu

    with Xpu(monkeypatch) as machine:
        yield machine


@pytest.fixture(params=["rocm", "xpu"])
def machine(request):
    return request.getfixturevalue(request.param)
