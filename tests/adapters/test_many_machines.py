from support import ROOT, mpiexec, torchrun


def test_ddp_zero_and_fsdp_match_one_process_and_resume(tmp_path):
    output = torchrun(ROOT / "tests" / "adapters" / "ranks_torch.py", tmp_path).stdout
    assert output.count("matches") == 6


def test_mpi_ranks_end_on_the_same_mean():
    assert mpiexec(3, ROOT / "tests" / "adapters" / "ranks_mpi.py").stdout.count("averaged") == 3
