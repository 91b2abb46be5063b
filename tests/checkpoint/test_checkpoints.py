"""State dicts and files."""

import io
import json
import os
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import table
import torch
from support import (
    EVERY_FORMAT,
    ROOT,
    bits,
    device,
    frozen,
    host,
    joined,
    normal,
    python,
)

import clopt
from clopt._checkpoint import file
from clopt._ops import formats

FIXTURES = ROOT / "tests" / "fixtures"
SHAPES = [(3, 5), (70,), (), (0,)]


def make(name, format_name, params=None, **changes):
    """An optimizer with everything that a checkpoint has to hold."""
    dtype, storage = EVERY_FORMAT[format_name]
    params = params or clopt.to_device(table.weights(SHAPES, dtype))
    options = table.options_of(name) | storage | {"ema_decay": 0.9}
    options |= {"scaler": clopt.LossScaler(1, growth_interval=3), **changes}
    options["lr"] = clopt.schedules.cosine(options["lr"], 20)
    return params, getattr(clopt, name)(params, **options)


def go(params, optimizer, steps):
    return table.train("", params, {"lr": None}, steps, optimizer)


RESUMED = [
    *((name, "float32") for name in table.TABLE),
    *(("AdamW", name) for name in list(EVERY_FORMAT)[1:]),
    ("AdEMAMix", "int4"),
]


def resume_all(folder):
    """Run in a new process."""
    for name, format_name in RESUMED:
        stem = f"{folder}/{name}-{format_name}"
        weights = safetensors.numpy.load_file(f"{stem}.weights")
        params = clopt.to_device([weights[str(k)] for k in range(len(SHAPES))])
        _, optimizer = make(name, format_name, params, seed=99)
        optimizer.load(stem)
        go(params, optimizer, range(5, 10)).save(stem)
        np.save(stem, joined(params))


@pytest.mark.slow
def test_every_optimizer_and_format_resumes_in_a_new_process(tmp_path):
    straight = {}
    for name, format_name in RESUMED:
        stem = f"{tmp_path}/{name}-{format_name}"
        params, optimizer = make(name, format_name)
        go(params, optimizer, range(5)).save(stem)
        safetensors.numpy.save_file(
            {str(k): p.get() for k, p in enumerate(params)}, f"{stem}.weights"
        )
        go(params, optimizer, range(5, 10)).save(f"{stem}.straight")
        straight[stem] = joined(params)
    script = f"import test_checkpoints; test_checkpoints.resume_all({str(tmp_path)!r})"
    python("-c", script, cwd=ROOT / "tests" / "checkpoint")
    for stem, weights in straight.items():
        assert bits(np.load(f"{stem}.npy")) == bits(weights), stem
        saved, wanted = (file.load(path, optimizer._params) for path in (stem, f"{stem}.straight"))
        assert frozen(saved) == frozen(wanted), stem


@pytest.mark.core
@pytest.mark.parametrize(
    ("version", "format_name"), [*((1, name) for name in EVERY_FORMAT), (2, "int4")]
)
def test_released_files_load_for_ever(shape, version, format_name):
    """These were written after five steps of `make("AdamW", ...)`. Never write them again."""
    path = FIXTURES / f"v{version}-{format_name}.safetensors"
    _, optimizer = make("AdamW", format_name, seed=99)
    optimizer.load(path)
    saved, state = safetensors.numpy.load_file(path), optimizer.state_dict()
    loaded = {
        f"state.{k}.{name}": a for k, entry in state["state"].items() for name, a in entry.items()
    }
    codes = {key: loaded[key][..., 0] for key in loaded if f"{key}_scale" in loaded}
    is_converted = (version, format_name) == (1, "int4")
    assert loaded.keys() == saved.keys()
    assert (frozen(loaded | codes) != frozen(saved)) == is_converted
    assert (optimizer.steps, state["clopt"]["scaler"]) == (5, {"scale": 2, "good_steps": 2})
    storage = EVERY_FORMAT[format_name][1]
    assert state["clopt"]["seed"] == storage.get("seed", 0)
    # The codes must also still mean the same numbers.
    grads = [host(table.gradients(k, SHAPES)[1]) / (2 if k >= 3 else 1) for k in range(5)]
    decoded = optimizer.state_dict(portable=True)["state"][1]
    for name, beta, power in (("exp_avg", 0.9, 1), ("exp_avg_sq", 0.999, 2)):
        wanted = sum((1 - beta) * beta ** (4 - k) * g**power for k, g in enumerate(grads))
        limit = {"int8": 0.08, "int4": 0.3}.get(storage.get("state_dtype"), 0.008)
        limit = 0.4 if is_converted else limit  # It has been rounded twice.
        assert np.linalg.norm(decoded[name] - wanted) < limit * np.linalg.norm(wanted)


@pytest.mark.parametrize("moment", [1, 2])
def test_no_two_formats_are_saved_alike(moment):
    """Some state dicts have no header, so a loader has only planes and signs to go by."""
    meanings = {}
    for format in formats.for_saved_state(moment):
        planes = format.dtype, format.negative_scales, *(plane.suffix for plane in format.planes)
        meaning = "plain" if format.template == "stochastic" else format.template
        assert meanings.setdefault(planes, meaning) == meaning, format.name


def test_a_state_dict_is_a_snapshot_that_keeps_dtypes():
    optimizer = clopt.Adam([device([1], "bfloat16")])
    optimizer.step([device([1], "bfloat16")])
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg_sq"][0] = 1.001
    before = frozen(saved)
    optimizer.load_state_dict(saved)
    assert frozen(optimizer.state_dict()) == before
    optimizer.step([device([1], "bfloat16")])
    assert frozen(saved) == before
    assert saved["state"][0]["exp_avg_sq"].dtype == np.float32


def test_a_rate_is_restored_and_absent_state_means_never_stepped(tmp_path):
    p, grads = device([1]), [device([1])]
    first = clopt.SGD([p], 0.1, momentum=0.5, dampening=0.5)
    first.save(tmp_path / "state")
    second = clopt.SGD([p], 0.01, momentum=0.9)
    second.step(grads)
    second.load(tmp_path / "state")
    second.step(grads)
    assert (host(p), second.steps) == (pytest.approx(0.89), 1)


@pytest.mark.parametrize("name", table.IN_TORCH)
@pytest.mark.parametrize("giver", ["torch", "clopt"])
def test_state_goes_to_and_from_torch(name, giver):
    shapes, options = SHAPES[:3], table.options_of(name)
    params, tensors = table.weights(shapes), [torch.tensor(w) for w in table.weights(shapes)]
    form = {"fused": True} if name in ("Adam", "AdamW", "SGD") else {"foreach": True}

    def run(optimizer, steps):
        for step in steps:
            grads = normal(shapes, step + 1)
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.grad = torch.tensor(grad)
            optimizer.step(*[grads] * isinstance(optimizer, clopt.Optimizer))
        return optimizer

    peer = run(getattr(torch.optim, name)(tensors, **options, **form), range(4))
    ours = run(getattr(clopt, name)(params, **options), range(4))
    if giver == "torch":
        torch.save(peer.state_dict(), stream := io.BytesIO())
        stream.seek(0)
        (ours := getattr(clopt, name)(params)).load_state_dict(torch.load(stream))
    else:
        saved = ours.state_dict(portable=True)
        for entry in saved["state"].values():
            entry.update({key: torch.from_numpy(value) for key, value in entry.items()})
        (peer := getattr(torch.optim, name)(tensors)).load_state_dict(saved)
    run(peer, range(4, 8))
    run(ours, range(4, 8))
    np.testing.assert_allclose(joined(params), joined(t.numpy() for t in tensors), atol=1e-5)


def test_torchs_state_of_another_optimizer_is_refused():
    for ours in table.IN_TORCH:
        optimizer = getattr(clopt, ours)([device([1])])
        for theirs in set(table.IN_TORCH) - {ours} - ({"AdamW"} if ours == "Adam" else set()):
            decay = {} if theirs == "Rprop" else {"weight_decay": 0.1}
            peer = getattr(torch.optim, theirs)([tensor := torch.ones(1)], **decay)
            tensor.grad = torch.ones(1)
            peer.step()
            with pytest.raises(clopt.CheckpointError):
                optimizer.load_state_dict(peer.state_dict())


def test_tensors_match_by_name_and_keep_their_random_bits():
    weights, grads = (dict(zip("ab", normal([40, 40], seed), strict=True)) for seed in (0, 1))
    first = clopt.Adam(params := clopt.to_device(weights), state_dtype="int8")
    first.step(grads)
    second = clopt.Adam(twins := clopt.to_device({k: params[k] for k in "ba"}), state_dtype="int8")
    second.load_state_dict(first.state_dict())
    for _ in range(3):
        first.step(grads)
        second.step(grads)
    assert [bits(twins[k]) for k in "ab"] == [bits(params[k]) for k in "ab"]


@pytest.mark.parametrize("source", ["float32", "float16-24", "bfloat16-24", "int4"])
@pytest.mark.parametrize("target", ["float64", "bfloat16-32", "bfloat16-24", "int4"])
def test_formats_and_layouts_convert(tmp_path, source, target):
    (weight,) = normal([(9, 11)])
    params, first = make(
        "AdamW", source, [np.asfortranarray(weight).astype(EVERY_FORMAT[source][0])]
    )
    go(params, first, range(2, 5)).save(tmp_path / "state")
    _, second = make("AdamW", target, [weight.astype(EVERY_FORMAT[target][0])])
    second.load(tmp_path / "state")
    wanted, got = (o.state_dict(portable=True)["state"][0] for o in (first, second))
    for name, value in wanted.items():
        limit = {"float64": 1e-12, "bfloat16-32": 0.008, "bfloat16-24": 0.05, "int4": 0.25}[target]
        assert np.linalg.norm(got[name] - value) <= limit * np.linalg.norm(value)
    if (source, target) == ("bfloat16-24", "bfloat16-32"):
        narrow, wide = (o.state_dict()["state"][0]["p_residual"] for o in (first, second))
        np.testing.assert_array_equal(wide, narrow.astype(int) * 256)


def test_codes_mean_what_the_manual_says():
    p, grad = (np.asfortranarray(x) for x in normal([(9, 11)] * 2))
    (optimizer := clopt.AdEMAMix([p], state_dtype="int4")).step([grad])
    saved, decoded = (optimizer.state_dict(portable)["state"][0] for portable in (False, True))
    assert saved["_layout"].tolist() == [[9, 11], [1, 0]]

    def scale(name):
        return host(saved[f"{name}_scale"]).repeat(32)[:99]

    def nibbles(name):
        return (saved[name][:, None] >> np.arange(0, 32, 4) & 15).ravel()[:99]

    first, slow = (nibbles("exp_avg") ^ 8) - 8, saved["exp_avg_slow"].ravel("F").astype(int)
    whole = slow.astype(np.int8).astype(int)
    slow = np.float32(whole + ((slow - whole) >> 8 & 255) / 256)
    size = (np.maximum(np.abs(slow).view(np.int32) - 0x3B100000, 0) << 3).view(np.float32)
    b = scale("exp_avg_sq").astype("f").view(np.int32) >> 16
    spacing = np.array([1, 2, 4, 8, 12, 16, 20, 24])[b & 7] << 20
    factors = [0x3F800000 - (14 - nibbles("exp_avg_sq")) * spacing, (b & 0x7FF8) << 16]
    second = np.int32(factors).view("f").prod(0)
    for name, wanted, meant in (
        ("exp_avg", 0.1 * grad, first * np.abs(first) / 49 * -scale("exp_avg") * np.sqrt(second)),
        ("exp_avg_sq", 1e-3 * grad**2, second),
        ("exp_avg_slow", 1e-4 * grad, np.sign(slow) * size * scale("exp_avg_slow")),
    ):
        np.testing.assert_allclose(decoded[name].ravel("F"), meant, 1e-6)
        limit = {"exp_avg": 0.25, "exp_avg_sq": 0.3, "exp_avg_slow": 0.005}[name]
        assert np.linalg.norm(decoded[name] - wanted) < limit * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry.pop("_layout"), "lacks '_layout'"),
        (lambda entry: entry.update(_layout=np.int64([[5, 3], [0, 1]])), r"shape \(5, 3\)"),
        (lambda entry: entry.update(_layout=np.int64([[3, 5], [1, 1]])), "order"),
        (lambda entry: entry.update(exp_avg=entry["exp_avg"][:1]), "shape"),
    ],
)
def test_four_bits_that_do_not_fit_are_refused(change, message):
    optimizer = go(*make("AdamW", "int4"), range(3))
    change((saved := optimizer.state_dict())["state"][0])
    refused(optimizer, optimizer.load_state_dict, saved, message)


def rewritten(path, change):
    """The file with its header changed, and its checksum not."""
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    about = json.loads(header["__metadata__"]["clopt"])
    change(header, about)
    header["__metadata__"]["clopt"] = json.dumps(about)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def huge(header, about):
    header["state.1.ema"].update(shape=[2**40], data_offsets=[0, 2**42])


DAMAGE = {
    "empty": (lambda path: b"", "truncated"),
    "truncated": (lambda path: path.read_bytes()[:-1], "truncated"),
    "a flipped bit": (
        lambda path: (data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]),
        "checksum",
    ),
    "altered": (lambda path: rewritten(path, lambda _, about: about.update(steps=1)), "checksum"),
    "newer": (lambda path: rewritten(path, lambda _, about: about.update(version=3)), "newer"),
    "a huge tensor": (lambda path: rewritten(path, huge), "damaged"),
    "a huge header": (lambda path: struct.pack("<Q", 2**60) + path.read_bytes()[8:], "damaged"),
    "foreign": (lambda path: safetensors.numpy.save({"w": np.ones(3)}), "not written by"),
    "a pickle": (lambda path: b"\x80\x04K\x01." * 9, "no checkpoint"),
}


def refused(optimizer, load, saved, message):
    before = frozen(optimizer.state_dict())
    with pytest.raises(clopt.CheckpointError, match=message):
        load(saved)
    assert frozen(optimizer.state_dict()) == before


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused(tmp_path, damage):
    go(*make("AdamW", "float32"), range(3)).save(path := tmp_path / "state")
    path.write_bytes(DAMAGE[damage][0](path))
    optimizer = go(*make("AdamW", "float32"), range(1))
    refused(optimizer, optimizer.load, path, DAMAGE[damage][1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["clopt"].update(optimizer="Lion"), "saved by Lion"),
        (lambda s: s["clopt"]["weights"][2].update(shape=[1]), r"params\[2\] has shape"),
        (lambda s: s["clopt"].update(steps=-1), "steps"),
        (lambda s: s["param_groups"][0]["params"].pop(), "3 tensors, not 4"),
        (lambda s: s["param_groups"][0].update(betas=(0.9, 2)), "betas"),
        (lambda s: s["state"][1].pop("exp_avg"), "lacks 'exp_avg'"),
        (lambda s: s["state"][1].pop("step"), "lacks 'step'"),
        (lambda s: s["state"][1].update(other=np.ones(70)), "'other'"),
        (lambda s: s["state"][1].update(exp_avg=np.ones(7, "f")), "shape"),
        (lambda s: s["state"][1].update(exp_avg=np.ones(70, "b")), "int8"),
        (lambda s: s["state"].update({9: {}}), "tensor 9"),
        (lambda s: s.pop("state"), '"state"'),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(change, message):
    change(saved := go(*make("AdamW", "float32"), range(3)).state_dict())
    optimizer = go(*make("AdamW", "float32"), range(1))
    refused(optimizer, optimizer.load_state_dict, saved, message)


def test_a_missing_file(tmp_path):
    for kind in (FileNotFoundError, clopt.CheckpointError):
        with pytest.raises(kind):
            clopt.SGD([device([1])]).load(tmp_path / "absent")


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_previous_file(tmp_path, killed):
    (path := tmp_path / "state").write_bytes(b"previous")
    script = f"""
import resource, signal, numpy as np, clopt
optimizer = clopt.Adam([np.ones(100_000, np.float32)])
optimizer.step([np.ones(100_000, np.float32)])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
optimizer.save({str(path)!r})
"""
    done = python("-c", script, check=False)
    assert done.returncode < 0 if killed else "CheckpointError" in done.stderr
    assert path.read_bytes() == b"previous"
    assert killed or list(tmp_path.iterdir()) == [path]


def test_saving_and_loading_take_one_copy_of_the_state(tmp_path):
    params = [np.ones((512, 512), np.float32, order="F") for _ in range(16)]
    optimizer = clopt.Adam(params)
    optimizer.step([np.ones((512, 512), np.float32)] * 16)
    for call in (optimizer.save, optimizer.load):
        tracemalloc.start()
        call(tmp_path / "state")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.15 * optimizer.state_nbytes


def test_a_finished_schedule_and_a_rate_below_zero_save_and_load(tmp_path):
    optimizer = clopt.SGD([device([1])], [0.3, 0.2].__getitem__)
    for _ in range(2):
        optimizer.step([device([1])])
    resumed = clopt.SGD([device([1])])
    for rate in (0.2, -0.1):
        optimizer.save(tmp_path / "state")
        resumed.load(tmp_path / "state")
        assert (resumed.lr, resumed.steps) == (rate, 2)
        optimizer.param_groups[0]["lr"] = np.float64(-0.1)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_only_regular_files_are_written_or_read(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    (loop := tmp_path / "loop").symlink_to(loop)
    optimizer = clopt.SGD([device([1])])
    for path in (fifo, loop, tmp_path, tmp_path / ("x" * 300), "a\0b"):
        for call in (optimizer.save, optimizer.load):
            with pytest.raises(clopt.CheckpointError):
                call(path)
    assert (fifo.is_fifo(), loop.is_symlink(), len(list(tmp_path.iterdir()))) == (True, True, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_synced_and_then_its_folder(tmp_path, monkeypatch):
    synced, target = [], tmp_path.resolve() / "state"
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: synced.append((Path(f"/proc/self/fd/{fd}").readlink(), target.exists())),
    )
    clopt.SGD([device([1])]).save(target)
    assert (synced[0][0].suffix, synced[0][1]) == (".partial", False)
    assert synced[1:] == [(target.parent, True)]


def refuse_beyond_the_limits(folder):
    """Run in a new process."""
    import resource

    def write(name, header, size=0):
        with (path := Path(folder, name)).open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header.encode())
            file.truncate(8 + len(header) + size)
        return path

    def about(text):
        return json.dumps({"__metadata__": {"clopt": text}})

    tensor = {"dtype": "F32", "shape": [5 * 2**30], "data_offsets": [0, 20 * 2**30]}
    claims = json.dumps({"__metadata__": {"clopt": '{"version": 1}'}, "state.0.exp_avg": tensor})
    files = {
        write("deep", about("[" * 100_000 + "]" * 100_000)): "recursion",
        write("65 deep", about("[" * 66 + "]" * 66)): "deeper than 64",
        write("20 GiB", claims, 20 * 2**30): "more than the state",
        write("long", about("[" + "[]," * 3_000_000 + "0]")): "too long",
        write("at the limit", about("[" + "[]," * 2_700_000 + "0]")): 'lacks "version"',
    }
    optimizer = clopt.Adam([np.ones(4, np.float32)])
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))
    for path, message in files.items():
        with pytest.raises(clopt.CheckpointError, match=message):
            optimizer.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_beyond_the_limits_are_refused_within_512_mib(tmp_path):
    script = f"import test_checkpoints as t; t.refuse_beyond_the_limits({str(tmp_path)!r})"
    python("-c", script, cwd=ROOT / "tests" / "checkpoint")


def test_what_would_not_load_is_not_saved(tmp_path):
    optimizer = clopt.SGD([device([1])])
    for note in (object(), "x" * 9 * 2**20):
        optimizer.param_groups[0]["note"] = note
        with pytest.raises(clopt.CheckpointError):
            optimizer.save(tmp_path / "state")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("error", [AttributeError, KeyError, TypeError])
def test_a_bug_of_ours_is_not_blamed_on_the_checkpoint(monkeypatch, error):
    def bug(*_):
        raise error("ours")

    optimizer = go(*make("AdamW", "float32"), range(1))
    monkeypatch.setattr("clopt._params.state.fit", bug)
    with pytest.raises(error, match="ours"):
        optimizer.load_state_dict(optimizer.state_dict())
