"""The tests of NVIDIA's stream and its graphs, through HIP."""

import pytest
from test_torch_stream import *  # noqa: F403


@pytest.fixture
def stream(rocm):
    return rocm
