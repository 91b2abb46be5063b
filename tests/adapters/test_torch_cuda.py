"""clopt.torch on CUDA tensors, in place and by offload."""

import copy
import gc
import io
import sys

import pytest
import torch
from support import ROOT

import clopt.torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
sys.path.append(str(ROOT / "docs" / "examples"))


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


@pytest.mark.parametrize("offload", [False, True])
def test_no_race_on_a_side_stream(offload):
    """Every number is a small integer, so one stale read would show."""
    params = [torch.zeros(2**21, device="cuda", requires_grad=True) for _ in range(3)]
    optimizer = clopt.torch.SGD(params, 1.0, offload=offload)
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


def test_gradients_that_are_transposed_or_swapped_in_their_slots():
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


def test_no_second_copy_lasts_and_all_is_freed():
    def round_trip():
        p = torch.zeros(2**26, device="cuda", requires_grad=True)
        before = torch.cuda.memory_allocated()
        optimizer = clopt.torch.AdamW([p])
        (p * 2).sum().backward()
        optimizer.step()
        assert torch.cuda.memory_allocated() < before - p.nbytes + 2**20
        return optimizer._adapter._gpu

    gc.collect()
    gpu = round_trip()
    gc.collect()
    assert not [part for part in gpu._slices.values() if part.nbytes >= 2**28]
