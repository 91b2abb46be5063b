"""What only an NVIDIA GPU can show of clopt.torch. test_torch_stream.py has more for one."""

import copy
import gc
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
import table
import torch
from float64_steps import STORED, check_format_with_clipping, check_optimizer, few_steps  # noqa: F401
from streams import forget_cards
from support import FORMATS, ROOT, bits, frozen, interrupted, normal, python

import clopt.torch
from clopt._checkpoint import save
from clopt._devices import driver
from clopt._devices.cards import ptx
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.choice import cpu_queue
from clopt.torch._backends import self_check
from clopt.torch._backends import stream as backend
from clopt.torch._backends.stream import TorchStream, card_at

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
sys.path.append(str(ROOT / "docs" / "examples"))


def on_cuda(array):
    data = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).cuda()
    return data.view(getattr(torch, array.dtype.name)).view(array.shape)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", table.TABLE)
def test_the_stream_gives_the_bits_of_the_opencl_queue(name, format):
    if "NVIDIA" not in clopt.default_queue().device.platform.name:
        pytest.skip("needs the GPU as the default device")
    dtype, storage = FORMATS[format]
    shapes, options = [(33, 70), (4099,), (), (3, 5, 7)], table.options_of(name) | storage
    options |= {"max_grad_norm": 1.0, "ema_decay": 0.9}
    if name == "Muon":  # On the stream, its products are torch's.
        options["ns_steps"] = 0
    arrays = clopt.to_device(weights := normal(shapes, 0, dtype))
    core = getattr(clopt, name)(arrays, **options)
    optimizer = getattr(clopt.torch, name)(tensors := list(map(on_cuda, weights)), **options)
    for step in range(1, 4):
        core.step(clopt.to_device(grads := normal(shapes, step, dtype)))
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = on_cuda(grad)
        optimizer.step()
    results = [tensor.cpu().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors]
    assert results == list(map(bits, arrays))
    assert results[0] != weights[0].tobytes()
    saved = save.state_dict(optimizer._parts.params, [{}], portable=False)
    assert frozen(saved) == frozen(core.state_dict())


@pytest.mark.parametrize("offload", [False, True])
def test_a_transformer_follows_torch_and_resumes(offload):
    from torch_gpt import GPT, batches, iteration

    def make(kind, **options):
        torch.manual_seed(0)
        model = GPT(128).cuda()
        return model, kind(model.parameters(), lr=1e-3, **options)

    def losses(model, optimizer, some):
        # The fused attention kernels do not repeat to the bit.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.tensor([iteration(model, optimizer, windows) for windows in some])

    data = [windows for windows, _ in zip(batches(32, 8), range(200), strict=False)]
    model, optimizer = make(clopt.torch.AdamW, offload=offload)
    early = losses(model, optimizer, data[:150])
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    late = losses(model, optimizer, data[150:])
    wanted = losses(*make(torch.optim.AdamW), data)
    torch.testing.assert_close(torch.cat([early, late]), wanted, rtol=0.02, atol=0)
    assert wanted[-1] < wanted[0] - 2
    assert model.head.weight is model.tokens.weight
    assert all(v.is_cpu == offload for entry in optimizer.state.values() for v in entry.values())

    file.seek(0)
    for fresh, saved in zip(
        resumed := make(clopt.torch.AdamW, offload=offload), torch.load(file), strict=True
    ):
        fresh.load_state_dict(saved)
    assert losses(*resumed, data[150:]).equal(late)


@pytest.mark.parametrize("way", ["in place", "pinned", "through copies"])
def test_no_race_on_a_side_stream(way):
    """Every number is a small integer, so one stale read would show."""
    params = [torch.zeros(2**21, device="cuda", requires_grad=True) for _ in range(3)]
    queue = cpu_queue() if way == "through copies" else None
    optimizer = clopt.torch.SGD(params, 1.0, offload=way != "in place", queue=queue)
    wrong, total = torch.zeros((), device="cuda"), 0
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(200):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            loss = sum((p * (step % 7)).sum() for p in params)
            torch.cuda._sleep(2_000_000)
            loss.backward()
            optimizer.step()
            total += step % 7
            wrong += sum((p != -total).sum() for p in params)
        assert wrong.item() == 0


def test_weights_keep_their_identity_and_strides_and_gradients_their_meaning():
    def run(kind):
        torch.manual_seed(0)
        conv = torch.nn.Conv2d(3, 4, 3).cuda().to(memory_format=torch.channels_last)
        rnn, idle = torch.nn.LSTM(4, 4).cuda(), torch.nn.Parameter(torch.ones(3, device="cuda"))
        params = [
            *conv.parameters(),
            *rnn.parameters(),
            idle,
            torch.zeros(0, device="cuda", requires_grad=True),
        ]
        strides = [p.stride() for p in params]
        optimizer = kind(params, lr=0.01, momentum=0.9, weight_decay=0.1)
        for step in range(5):
            optimizer.zero_grad()
            assert all(p.grad is None for p in params)
            for _ in range(2):
                rnn(conv(torch.ones(2, 3, 3, 3, device="cuda")).flatten(1))[0].sum().backward()
            if step == 2:
                idle.grad = torch.ones_like(idle)
            optimizer.step()
        assert strides == [p.stride() for p in params]
        return params

    torch.testing.assert_close(run(clopt.torch.SGD), run(torch.optim.SGD), rtol=1e-3, atol=1e-4)


def test_gradients_that_are_transposed_or_swapped():
    def run(kind):
        a, b, c = params = [torch.zeros(2, 2, device="cuda", requires_grad=True) for _ in range(3)]
        optimizer, pattern = kind(params, lr=1.0), torch.arange(4.0, device="cuda").view(2, 2)
        for _ in range(2):
            optimizer.zero_grad()
            ((a + 2 * b + 3 * c) * pattern).sum().backward()
            a.grad.t_()
            b.grad, c.grad = c.grad, b.grad
            optimizer.step()
        return params, [p.grad for p in params]

    torch.testing.assert_close(run(clopt.torch.SGD), run(torch.optim.SGD), rtol=0, atol=0)


def test_seven_bytes_and_a_copy():
    model = torch.nn.Linear(64, 64).cuda().bfloat16()
    optimizer = clopt.torch.AdamW(
        model.parameters(), master_bits=24, state_dtype="int8", max_grad_norm=1
    )

    def go(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(64, device="cuda").bfloat16()).square().sum().backward()
            optimizer.step()
        return model.weight.detach().clone()

    before = go(model, optimizer)
    twin = copy.deepcopy((model, optimizer))
    assert (after := go(model, optimizer)).equal(go(*twin))
    assert not after.equal(before)


@pytest.mark.parametrize(("count", "ahead"), [(1000, 100), (20_000, 10)])
def test_the_host_runs_far_ahead_on_a_side_stream(count, ahead):
    """Each step has its own rate and addresses, and its gradients' memory is used again."""
    params = list(torch.zeros(count, 8, device="cuda"))
    optimizer = clopt.torch.SGD(params, 1.0, max_grad_norm=1e30)

    def step(number):
        optimizer.param_groups[0]["lr"] = number % 5
        grads = torch.full((count + number % 3, 8), number % 7.0, device="cuda")[-count:]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()

    steps = range(ahead)  # The pinned ring takes 4 MiB of addresses before the host has to wait.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            step(0)
        torch.cuda._sleep(2**34)
        (earlier := torch.cuda.Event()).record()
        for number in steps:
            step(number)
        assert not earlier.query()
        assert torch.stack(params).unique().tolist() == [-sum(k % 5 * (k % 7) for k in steps)]


def test_steps_keep_their_order_from_stream_to_stream_and_thread_to_thread():
    optimizer = clopt.torch.SGD([p := torch.zeros(9, device="cuda")], 1.0, momentum=0.5)
    grads = [torch.full_like(p, value) for value in (0, 8, 2, 1)]
    torch.cuda.synchronize()

    def step(grad, delay):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            p.grad = grad
            optimizer.step()

    for grad, delay in zip(grads[:3], (0, 2**29, 0), strict=True):
        with ThreadPoolExecutor() as pool:
            pool.submit(step, grad, delay).result()
    p.grad = grads[3]
    with ThreadPoolExecutor() as pool:  # A new thread has no context.
        pool.submit(optimizer.step).result()
    assert p.tolist() == [-(8 + 6 + 4)] * 9


def test_a_whole_iteration_in_a_graph():
    def run(graphed):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda")
        rate = torch.tensor(0.01, device="cuda")
        optimizer = clopt.torch.AdamW(model.parameters(), rate, max_grad_norm=1, capturable=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def iteration():
            optimizer.zero_grad()
            model(x).tanh().square().sum().backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            iteration()
        torch.cuda.synchronize()
        if graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                iteration()
        for _ in range(20):
            scheduler.step()
            graph.replay() if graphed else iteration()
        return model.state_dict(), optimizer.state_dict()["state"], optimizer.steps

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_step_is_whole_or_not_made():
    optimizer = clopt.torch.SGD([p := torch.zeros(2, device="cuda")], 1.0, max_grad_norm=9)
    p.grad = torch.ones_like(p)
    optimizer.step()
    for line in range(1, interrupted(optimizer.step, -1) + 1):
        interrupted(optimizer.step, line)
        assert p.tolist() == [-optimizer.steps] * 2, line


MEMORY = """
import gc, torch, clopt.torch
p = torch.zeros(2**27, device="cuda")
p.grad = torch.ones_like(p)
torch.cuda.synchronize()
free, allocated = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
address, optimizer = p.data_ptr(), clopt.torch.AdamW([p], max_grad_norm=1)
gc.disable()
optimizer.step()
torch.cuda.synchronize()
assert p.data_ptr() == address
print(torch.cuda.memory_allocated() - allocated - 2 * p.nbytes)
print(free - torch.cuda.mem_get_info()[0] - 2 * p.nbytes)
del optimizer
print(torch.cuda.memory_allocated() - allocated, clopt.cache_info().builds)
"""


@pytest.mark.usefixtures("by_opencl")
def test_the_card_holds_the_state_and_little_more_and_all_is_freed(tmp_path, worker_id):
    beyond = []
    for builds in (4, 0):
        done = python("-c", MEMORY, CLOPT_CACHE_DIR=tmp_path)
        in_torch, on_card, left, built = map(int, done.stdout.split())
        assert (0 <= in_torch < 2**21, left, built) == (True, 0, builds)
        beyond.append(on_card)
    if worker_id != "master":
        pytest.skip("the card's own count needs a run without other workers")
    assert max(beyond) < 100 * 2**20


@pytest.mark.usefixtures("by_opencl")
def test_no_opencl_context_outlives_a_compilation(monkeypatch, tmp_path):
    contexts, real = [], cl.Context
    monkeypatch.setattr(cl, "Context", lambda d: contexts.append(real(d)) or contexts[-1])
    forget_cards(monkeypatch)  # and their programs
    monkeypatch.setenv("CLOPT_CACHE_DIR", str(tmp_path))
    gc.disable()
    try:
        clopt.torch.LAMB([torch.zeros(2, device="cuda")])
        clopt.torch.LAMB([torch.zeros(2, device="cuda")])
        assert [context.reference_count for context in contexts] == [1]
    finally:
        gc.enable()


def test_a_graph_replays_an_output_layer_for_any_labels(monkeypatch):
    monkeypatch.setattr("clopt.torch._loss.chunks.OPENING", 1)
    x, w = (torch.randn(rows, 8, device="cuda", requires_grad=True) for rows in (300, 37))
    # The warm-up needs rows that count, or the backward pass would first call cuBLAS in the graph.
    target = torch.ones(300, dtype=torch.int64, device="cuda")

    def run():
        loss = clopt.torch.linear_cross_entropy(x, w, target)
        loss = loss + clopt.torch.token_log_probs(x, w, target).log_probs.square().mean()
        return loss.detach(), *torch.autograd.grad(loss, (x, w))

    with torch.cuda.stream(torch.cuda.Stream()):
        run()
    torch.cuda.synchronize()
    target.fill_(-100)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        made = run()
    target.fill_(2)
    graph.replay()
    torch.testing.assert_close(made, run())


def test_the_self_check_of_other_vendors_passes():
    where = torch.device("cuda", 0)
    assert (
        self_check.first_fault(TorchStream(card_at(where), where), where, self_check.FAMILIES)
        is None
    )


@pytest.fixture
def by_opencl():
    if not isinstance(card_at(torch.device("cuda", 0)).compiler, ptx.ByOpenCL):
        pytest.skip("needs NVIDIA's OpenCL as the compiler")


@pytest.fixture
def by_clang(monkeypatch):
    """As on WSL2, where NVIDIA's OpenCL is missing."""
    monkeypatch.setattr(ptx, "opencl_twin", lambda *_: None)
    forget_cards(monkeypatch)
    try:
        assert "clang" in backend.card_at(torch.device("cuda", 0)).compiler.description
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("by_clang", "few_steps")
@pytest.mark.parametrize("name", table.TABLE)
def test_every_optimizer_by_clang(name):
    check_optimizer(name, "cuda")


@pytest.mark.usefixtures("by_clang", "few_steps")
@pytest.mark.parametrize("format_name", STORED)
def test_every_format_by_clang(format_name):
    check_format_with_clipping(format_name, "cuda")


@pytest.mark.usefixtures("by_opencl")
def test_what_is_refused(monkeypatch, tmp_path):
    (tmp_path / "rule.cl.j2").write_text("p = p - lr * g * (scalar)get_global_id(0);")

    class Placed(clopt.Optimizer):
        template = tmp_path / "rule.cl.j2"
        hyperparameters = {"lr": clopt.Hyper(1)}

    params = [torch.zeros(2, device="cuda")]
    with pytest.raises(ValueError, match=r"params\[0\].*PTX.*offload=True"):
        clopt.torch.adapt(Placed)(params)
    optimizer = clopt.torch.SGD(params)
    params[0].grad = torch.zeros(2, device="cuda")
    params[0].grad.data = torch.zeros(2)
    with pytest.raises(ValueError, match=r"grads\[0\] is on cpu"):
        optimizer.step()
    with pytest.raises(torch.OutOfMemoryError, match="state_dtype"):
        optimizer._parts.backend.device.zeros(2**37 * 15)
    monkeypatch.setattr(driver, "devices", dict)
    monkeypatch.setenv("PATH", "")  # no clang either
    forget_cards(monkeypatch)
    with pytest.raises(ValueError, match=r"OpenCL compiler.*offload=True"):
        clopt.torch.SGD(params)
