"""The manual's code runs, its links lead somewhere, and the examples do what they say."""

import re

import numpy as np
import pytest
from support import ROOT, can_offload, mpiexec, python, torchrun

import clopt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "docs" / "examples"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path):
    if "offload=True" in (code := "\n".join(blocks(page, "python"))) and not can_offload():
        pytest.skip("offload needs a driver for the CPU")
    if "BitsAndBytes" in code:
        pytest.importorskip("bitsandbytes")
    for template in blocks(page, "jinja"):
        if named := re.match(r"{# (\S+) #}", template):
            (tmp_path / named[1]).write_text(template)
    (tmp_path / "page.py").write_text(code)
    mpi = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    # Left to choose, tinygrad makes a CUDA context of its own current in the place of torch's.
    python("page.py", cwd=tmp_path, DEV="CL", GLOO_SOCKET_IFNAME="lo", **mpi)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in clopt.__all__ if not re.search(rf"[`.]{name}[`(]", text)] == []


def numbers(pattern, text):
    return np.array([found.split() for found in re.findall(pattern, text, re.MULTILINE)], float)


def test_the_demo_learns():
    done = python("-W", "error", EXAMPLES / "train_text.py", "--steps", 200)
    held_out = numbers(r"^ *\d+ +[\d.]+ +([\d.]+) +[\d.]+ +[\d.]+$", done.stdout)
    assert held_out[0] > 5
    assert held_out[-1] < 2.2
    assert "A sample" in done.stdout
    assert not done.stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "latin-1"])
def test_the_demo_reads_any_encoding(tmp_path, encoding):
    (path := tmp_path / "text").write_bytes(("déjà vu, " * 900).encode(encoding))
    output = python(EXAMPLES / "train_text.py", path, "--steps", 100, PYTHONUTF8=1).stdout
    assert "déjà vu, déjà vu" in output


def test_the_demo_explains_a_bad_file(tmp_path):
    (path := tmp_path / "short").write_text("too short")
    assert python(EXAMPLES / "train_text.py", path, check=False).stderr.startswith(
        "train_text: the"
    )


def test_micro_batches_equal_one_batch():
    assert float(python(EXAMPLES / "micro_batches.py").stdout.split()[-1]) < 1e-6


@pytest.mark.slow
def test_few_bytes_learn_as_float32_does(tmp_path):
    output = python(EXAMPLES / "compare_precision.py", "--steps", 400, cwd=tmp_path).stdout
    wide, plain, *narrow = numbers(r"loss ([\d.]+)$", output).ravel()
    assert narrow == pytest.approx([wide] * 2, rel=0.02)
    assert plain > 1.02 * wide
    assert (tmp_path / "precision.svg").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [["torch_gpt.py"], ["tinygrad_gpt.py", "--layers=1", "--width=32"]]
)
def test_a_gpt_follows_its_frameworks_own_optimizer(script):
    # PoCL takes minutes to compile tinygrad's kernels once they are optimized.
    output = python(EXAMPLES / script[0], *script[1:], "--steps", 16, DEV="CL", NOOPT=1).stdout
    theirs, ours = numbers(r"loss ([\d. ]+);", output)
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert ours[-1] < ours[0] - 0.5


@pytest.mark.slow
def test_preference_tuning_learns_the_preference():
    output = python(EXAMPLES / "preference_tuning.py", "--steps", 40).stdout
    before, after = numbers(r"preferred in (\d+)%", output).ravel()
    assert (before < 10, after > 80) == (True, True)


@pytest.mark.slow
def test_a_student_approaches_its_teacher():
    output = python(EXAMPLES / "distillation.py", "--steps", 100).stdout
    before, after, teacher = numbers(r"held-out loss ([\d.]+)", output).ravel()
    assert after - teacher < 0.15 * (before - teacher)


@pytest.mark.slow
def test_the_sweep_of_models():
    output = python(EXAMPLES / "which_models_fuse.py", "t5", "gemma2", "mobilebert").stdout
    assert re.findall(r": (\w+).*\n +(.*)", output) == [
        ("fused", "gemma2"),
        ("fused", "t5"),
        ("refused", "mobilebert"),
    ]


@pytest.mark.slow
def test_data_parallel_with_torchrun():
    losses = numbers(r"loss ([\d.]+),", torchrun(EXAMPLES / "torch_ddp.py", "--steps", 20).stdout)
    assert losses[-1] < losses[0] - 1


@pytest.mark.slow
def test_fsdp_with_muon_resumes_on_other_ranks(tmp_path):
    script = EXAMPLES / "torch_fsdp.py", tmp_path, "--steps", 30
    outputs = [torchrun(*script, ranks=ranks).stdout for ranks in (2, 3)]
    first, second = (numbers(r"loss ([\d.]+)", output).ravel() for output in outputs)
    assert "step 30 on 3 ranks" in outputs[1]
    assert second[0] < first[0] - 1.5
    assert second[-3:].mean() < first[-3:].mean() - 0.1  # One batch's loss is too noisy.


@pytest.mark.slow
def test_word_embeddings_reach_torchs_loss():
    output = python(EXAMPLES / "word_embeddings.py", "--steps", 150).stdout
    theirs, ours, *narrow = numbers(r"loss ([\d.]+),", output).ravel()
    assert theirs < 2.8 and ours == pytest.approx(theirs, abs=1e-3)  # It starts at 4.16.
    assert narrow == pytest.approx([theirs] * 2, rel=0.01)


def test_data_parallel_with_mpiexec():
    output = mpiexec(2, EXAMPLES / "mpi_data_parallel.py", "--steps", 40).stdout
    assert numbers(r"loss ([\d.]+)", output) < 3
    assert "2 ranks hold 1 version" in output
