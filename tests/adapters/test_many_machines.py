import math

import pytest
import torch
from support import ROOT, mpiexec, torchrun

WHOLE = ["ddp", "zero", "zero-views"]
SHARDED = ["fsdp", "fsdp1", "fsdp1-original"]


@pytest.mark.parametrize(
    ("device", "backend", "ranks", "ways"),
    [
        # On a CPU, the last mixes up the moments in its checkpoint, those of torch's own AdamW too.
        ("cpu", "gloo", 2, WHOLE + SHARDED[:-1]),
        ("cuda", "nccl", 1, WHOLE + SHARDED),  # NCCL allows one rank on a card.
        ("cuda", "gloo", 2, WHOLE + SHARDED),
    ],
    ids=["cpu", "nccl", "gloo-on-cuda"],
)
def test_ddp_zero_and_fsdp_match_one_process_and_resume(tmp_path, device, backend, ranks, ways):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    script = ROOT / "tests" / "adapters" / "ranks_torch.py"
    output = torchrun(script, tmp_path, device, backend, *ways, ranks=ranks).stdout
    assert output.count("matches") == ranks * (len(ways) + 1)  # and FSDP2 with offload


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param([("cpu", "gloo", 2), ("cpu", "gloo", 1)], id="cpu"),
        pytest.param(
            [("cpu", "gloo", 4), ("cpu", "gloo", 2, 2), ("cpu", "gloo", 3)],
            id="cpu-more",
            marks=pytest.mark.slow,
        ),
        pytest.param([("cuda", "gloo", 2), ("cuda", "nccl", 1)], id="cuda"),
    ],
)
def test_every_rule_and_format_under_fsdp2(tmp_path, runs):
    """Each run has a device, a back end, and its mesh's shape."""
    if runs[0][0] == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    for number, run in enumerate(runs):
        script, ranks = ROOT / "tests" / "adapters" / "ranks_fsdp2.py", math.prod(run[2:])
        output = torchrun(script, tmp_path, *run, ranks=ranks).stdout
        assert output.count("passes") == ranks
        assert output.count("resharded") == 10 * number * ranks


def test_mpi_ranks_end_on_the_same_mean():
    assert mpiexec(3, ROOT / "tests" / "adapters" / "ranks_mpi.py").stdout.count("averaged") == 3
