import json

import pytest
from support import python

import clopt
from clopt import _known_answers as known_answers
from clopt._cli.bench import line
from clopt._cli.devices import torch_cards
from clopt._cli.main import main


def test_devices_marks_the_default(capsys):
    assert main(["devices"]) == 0
    assert f"{clopt.default_queue().device.name}  (default)" in capsys.readouterr().out


def test_a_broken_torch_does_not_hide_the_devices(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no libcudnn')")
    done = python("-m", "clopt", "devices", cwd=tmp_path)
    assert ("(default)" in done.stdout, "imported: no libcudnn" in done.stderr) == (True, True)


def test_a_device_that_does_not_exist():
    done = python("-m", "clopt", "devices", check=False, PYOPENCL_CTX="nonesuch")
    assert (done.returncode, done.stderr[:38]) == (1, "clopt: PYOPENCL_CTX=nonesuch names no ")


def test_check_passes_and_can_fail(capsys, monkeypatch):
    assert main(["check"]) == 0
    assert "0 failed" in capsys.readouterr().out
    monkeypatch.setattr(clopt, "grad_norm", lambda _: 1.0)
    assert main(["check"]) == 1
    cards = len(torch_cards())  # Each has the self-check too.
    passed = (len(known_answers.FAMILIES) - 1) * (1 + cards) + cards
    assert f"{passed} passed, {1 + cards} failed" in capsys.readouterr().out


def test_source(capsys):
    assert main(["source", "adamw", "--dtype", "bfloat16", "--option", "state_dtype=int8"]) == 0
    assert "encode_int8" in capsys.readouterr().out
    assert main(["source", "sgd", "--option", "momentum=-1"]) == 1
    assert "momentum must be" in capsys.readouterr().err


def test_source_for_a_vendor(capsys):
    sources = {}
    for vendor in ("amd", "intel", "apple", "nvidia"):
        assert main(["source", "adamw", "--profile", vendor]) == 0
        sources[vendor] = capsys.readouterr().out
        assert f"#define GROUP {128 if vendor == 'nvidia' else 256}" in sources[vendor]
    assert [vendor for vendor in sources if "switch" in sources[vendor]] == ["nvidia"]
    assert [vendor for vendor in sources if "x##_15" not in sources[vendor]] == ["apple"]
    assert main(["source", "adamw", "--profile", "apple", "--dtype", "float64"]) == 1
    assert "apple has no float64" in capsys.readouterr().err


def test_bench(capsys, tmp_path):
    small = ["bench", "--shrink", "500", "--rounds", "1"]
    assert main([*small, "--json", "--plot", str(tmp_path / "chart.svg")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["results"]) == 11
    for row in report["results"]:
        assert 0 < row["host_ms"] <= row["ms"]
        assert row["share_of_copy"] == pytest.approx(row["gb_per_s"] / report["copy_gb_per_s"])
    assert "torch fused" in (tmp_path / "chart.svg").read_text()
    assert main([*small, "--suite", "adapters", "--only", "torch adamw"]) == 0
    out = capsys.readouterr().out
    assert "int8 state" in out
    assert main([*small, "--only", "nonesuch"]) == 1


def test_bench_of_offload(capsys):
    assert main(["bench", "--suite", "offload", "--shrink", "200", "--rounds", "1", "--json"]) == 0
    rows = {row["workload"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    assert rows["offloaded AdamW, int4"]["ms"] > 0
    assert rows["offloaded Llama"]["peers_ms"].keys() >= {"state on the card", "no optimizer"}


def test_bench_of_training(capsys):
    assert main(["bench", "--suite", "training", "--shrink", "200", "--rounds", "1", "--json"]) == 0
    rows = {row["workload"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    assert {"Llama in 7 bytes", "Llama in 3 bytes"} < rows.keys()
    assert "GPT-2, compiled" not in rows
    assert rows["GPT-2"]["peers_ms"]["torch fused"] > 0
    assert rows["Qwen"]["peers_ms"]["torch fused"] > 0
    memory = {"peak_mib": 10, "peers_peak_mib": {"torch": 20}}
    assert line(rows["GPT-2"] | memory).endswith("peak memory, MiB: clopt 10.0, torch 20.0")


@pytest.mark.slow
def test_bench_of_losses(capsys):
    assert main(["bench", "--suite", "losses", "--shrink", "50", "--rounds", "1", "--json"]) == 0
    rows = {row["workload"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    assert rows["clopt.torch cross-entropy, images"]["peers_ms"]["torch"] > 0
    assert rows["768 x 50257"]["peers_ms"]["the products alone"] > 0
    layers = [row for row in rows.values() if "weight_error" in row]
    assert {"each token", "distillation"} < {row["workload"].split(", ")[-1] for row in layers}
    for row in layers:  # Every contender computes the same loss, or its time would mean nothing.
        for key in "input_error", "weight_error":
            assert all(0 < error < 0.05 for error in (row[key], *row[f"peers_{key}"].values()))
    assert "error of the weight's gradient: clopt " in line(layers[0])
