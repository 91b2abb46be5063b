"""Training through each vendor's real compiler and calls, against float64."""

import layers
import pytest
import table
import test_heads
import torch
from float64_steps import STORED, check_format_with_clipping, check_optimizer, few_steps  # noqa: F401

import clopt
import clopt.torch
from clopt._devices.cards import lanes
from clopt._devices.cards.comgr import Comgr
from clopt.torch._backends import self_check
from clopt.torch._loss import chunks

pytestmark = pytest.mark.usefixtures("few_steps")


@pytest.mark.parametrize("name", table.TABLE)
def test_every_optimizer(machine, name):
    check_optimizer(name)


@pytest.mark.parametrize("format_name", STORED)
def test_every_format_with_clipping(machine, format_name):
    check_format_with_clipping(format_name)


@pytest.mark.parametrize(("releases", "eager"), [(False, False), (True, False), (True, True)])
def test_offloaded_state_has_the_same_bits(machine, monkeypatch, releases, eager):
    """AMD's stand-in runs the lanes as late or as early as it may, so a missing wait shows."""
    machine.eager_lanes = eager
    monkeypatch.setattr(lanes, "LEAST_BYTES", 1)

    def trained(offload):
        torch.manual_seed(0)
        params = [torch.randn(size, requires_grad=True) for size in (402, 403, 4100, 400, 401)]
        optimizer = clopt.torch.Adam(params, 0.1, offload=offload, gradient_release=releases)
        for _ in range(3):
            sum(param.square().sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer._parts.backend.in_place
        return [param.clone() for param in params], optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_waves_of_64(rocm, monkeypatch):
    """As CDNA's cards have. The self-check runs in them too."""
    monkeypatch.setattr(Comgr, "options", (*Comgr.options, "-mwavefrontsize64"))
    monkeypatch.setattr(self_check.disk, "read", lambda _: None)
    check_optimizer("LAMB")
    assert {each.code.kernel[".wavefront_size"] for each in rocm.hip.kernels.values()} == {64}


def test_loss_scaling_skips_a_step_and_recovers(machine):
    weight, scaler = (
        torch.ones(300, dtype=torch.float16, requires_grad=True),
        clopt.LossScaler(2**16),
    )
    optimizer, skipped = clopt.torch.SGD([weight], 0.25, scaler=scaler), []
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.scale_loss(weight.float().sum()).backward()
        optimizer.step()
        skipped.append(optimizer.last_step.skipped)
    assert (skipped, scaler.scale) == ([True, False, False], 2**15)
    assert weight.tolist() == [0.5] * 300


def test_gradient_release(machine):
    def run(dtype, kind, **options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(3))).to(dtype)
        optimizer, before = kind(model.parameters(), 0.1, **options), model[2].weight.clone()
        for _ in range(2):
            model(torch.randn(4, 6).to(dtype)).square().sum().backward()
            assert model[2].weight.equal(before) != bool(options)
            optimizer.step()
            optimizer.zero_grad()
            before = model[2].weight.clone()
        return [p.float() for p in model.parameters()]

    got = run(torch.float32, clopt.torch.AdamW, gradient_release=True)
    torch.testing.assert_close(got, run(torch.float64, torch.optim.AdamW))


def test_a_checkpoint_resumes_to_the_bit(machine):
    params = [torch.linspace(-1, 1, 700).requires_grad_() for _ in range(2)]
    optimizers = [clopt.torch.AdamW([p], 0.1) for p in params]
    for param in params:
        param.grad = torch.linspace(-3, 5, 700)
    optimizers[0].step()
    params[1].data.copy_(params[0])
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    for param, optimizer in zip(params, optimizers, strict=True):
        param.grad = torch.ones(700)
        optimizer.step()
    assert params[0].equal(params[1])


def test_clip_grad_norm(machine):
    (weight := torch.zeros(2500, requires_grad=True)).grad = torch.full((2500,), 2.0)
    assert clopt.torch.clip_grad_norm_(weight, 50).item() == pytest.approx(100)
    torch.testing.assert_close(weight.grad, torch.ones(2500))


def with_gradients(loss, inputs):
    return loss, *torch.autograd.grad(3 * loss, inputs)


@pytest.mark.parametrize("classes", [5, 301, 9001])  # for one work-item, a team and a whole group
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_cross_entropy(machine, classes, dtype, tolerance):
    torch.manual_seed(0)
    logits, target = (3 * torch.randn(3, classes)).to(dtype), torch.tensor([4, -100, classes - 1])
    exact = logits.double().requires_grad_()
    got = with_gradients(clopt.torch.cross_entropy(logits.requires_grad_(), target), logits)
    wanted = with_gradients(torch.nn.functional.cross_entropy(exact, target), exact)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=1e-7, check_dtype=False)


def test_linear_cross_entropy(machine):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 8), (301, 8))]
    exact, target = [x.double() for x in inputs], torch.tensor([0, 300, -100, 7, 7])
    got = clopt.torch.linear_cross_entropy(*inputs, target, label_smoothing=0.1)
    wanted = torch.nn.functional.cross_entropy(exact[0] @ exact[1].T, target, label_smoothing=0.1)
    torch.testing.assert_close(
        with_gradients(got, inputs),
        with_gradients(wanted, exact),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-6,
    )


def test_log_probs_and_distillation_with_rows_skipped(machine, monkeypatch):
    monkeypatch.setattr(chunks, "CARD", chunks.Tuning(1, 2, 16))
    monkeypatch.setattr(chunks, "OPENING", 1)
    (x, w, b), target = layers.layer("cpu", rows=(5,)), layers.labels("cpu", 5)
    test_heads.check_log_probs([x, w, b], target, temperature=0.7)
    teacher = test_heads.teacher_of("cpu", rows=(5,))
    test_heads.check_divergence([x, w], teacher, mask=target >= 0, beta=0.3)


def test_a_graph_replays_an_output_layer_for_any_labels(rocm, monkeypatch):
    monkeypatch.setattr(chunks, "OPENING", 1)
    (x, w, _), target, made = layers.layer("cpu", rows=(3,)), torch.tensor([-100, -100, 1]), []

    def run():
        return with_gradients(clopt.torch.linear_cross_entropy(x, w, target), (x, w))

    run()
    replay = rocm.capture(lambda: made.extend(run()))
    target.fill_(2)
    replay()
    torch.testing.assert_close(made, run())
