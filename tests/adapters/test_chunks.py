"""The output layer's loop: the rows that it skips, its plans, and the error of its sums."""

import pytest
import torch
import transformers
from layers import CLASSES, FEATURES, ROWS, Work, labels, layer, random
from streams import OnTheCpu, stream  # noqa: F401
from support import counted
from torch.nn import functional

import clopt.torch
from clopt._devices.choice import host_queue
from clopt._devices.profile import profile_of
from clopt._launch import cache
from clopt.torch import (
    cross_entropy,
    linear_cross_entropy,
    linear_distillation_loss,
    token_log_probs,
)
from clopt.torch._loss import chunks, counting

# ruff: noqa: F811

LOSSES = {
    "cross-entropy": linear_cross_entropy,
    "by row": lambda x, w, y: linear_cross_entropy(x, w, y, reduction="none").square().sum(),
    "log-probs": lambda x, w, y: sum(token_log_probs(x, w, y, entropy=True)[:2]).square().sum(),
    "distillation": lambda x, w, y: linear_distillation_loss(x, w, x.flip(1), w, mask=y >= 0),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """On a stream, four rows are enqueued before the count is waited for."""
    monkeypatch.setattr(chunks, "CARD", chunks.Tuning(1, 2, 16))
    monkeypatch.setattr(chunks, "OPENING", 3 * FEATURES * CLASSES)


def results(name, x, w, target):
    return (loss := LOSSES[name](x, w, target)), *torch.autograd.grad(loss / 2, (x, w))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kept", [[], [20], [1, 2, 3, 5, 8, 13, 19], range(ROWS)], ids=len)
def test_a_card_skips_ignored_rows(stream, monkeypatch, name, kept):
    (x, w, _), target = layer(stream.device), torch.full((ROWS,), -100, device=stream.device)
    target[list(kept)] = 5
    got = results(name, x, w, target)
    monkeypatch.setattr(chunks, "OPENING", 2**35)
    torch.testing.assert_close(got, results(name, x, w, target))


def test_the_card_has_work_while_the_host_waits(monkeypatch):
    OnTheCpu(monkeypatch, "cpu-shape")
    (x, w, _), target, seen = layer("cpu"), torch.tensor([-100] * (ROWS - 6) + [1] * 6), []
    wait, row = counting.Count.wait, FEATURES * CLASSES
    monkeypatch.setattr(
        counting.Count, "wait", lambda c: seen.append(work.multiplications) or wait(c)
    )
    monkeypatch.setattr(chunks, "CARD", chunks.Tuning(2**20, 2, 16))
    with Work() as work:
        linear_cross_entropy(x, w, target).backward()
    assert (seen, work.multiplications) == ([4 * row], 3 * 6 * row)


def small_model(where):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=CLASSES, n_embd=FEATURES, n_layer=1, n_head=1)
    config.update(dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0))
    return transformers.GPT2LMHeadModel(config).to(where)


def test_a_fused_model_counts_its_labels_before_it_runs(stream, monkeypatch):
    model, target = small_model(stream.device), labels(stream.device, 3, 7)
    wanted, before = model(target.abs() % 5, labels=target).loss, []
    clopt.torch.fuse_loss(model)
    counts = counted(monkeypatch, counting.Count, "__init__")
    model.transformer.register_forward_pre_hook(lambda *_: before.append(len(counts)))
    torch.testing.assert_close(model(target.abs() % 5, labels=target).loss, wanted)
    assert (before, len(counts)) == ([1], 1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_that_changes_its_labels_drops_no_row(in_place):
    class Filling(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels=labels.abs_() if in_place else labels.abs())

    model, tokens = (
        Filling(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)),
        labels("cpu", 3, 7),
    )
    for module in model.modules():
        module.p = 0  # no dropout
    wanted = model(tokens.abs(), tokens.abs()).loss
    torch.testing.assert_close(clopt.torch.fuse_loss(model)(tokens.abs(), tokens).loss, wanted)


@pytest.mark.parametrize("name", [*LOSSES, "logits"])
@pytest.mark.parametrize("on_stream", [False, True])
def test_a_batch_of_a_new_length_needs_no_new_plan(monkeypatch, name, on_stream):
    if on_stream:
        OnTheCpu(monkeypatch, "cpu-shape")
        monkeypatch.setattr(chunks, "CARD", chunks.Tuning(2**20, 2, 16))
    elif not profile_of(host_queue().device).uses_host_memory:
        pytest.skip("tensors that are copied to the device have a plan for each length")
    monkeypatch.setitem(
        LOSSES, "logits", lambda x, w, y: cross_entropy((x @ w.T)[None].mT, y[None])
    )
    w = random("cpu", CLASSES, FEATURES)
    results(name, random("cpu", 60, FEATURES), w, labels("cpu", 60))
    plans = counted(monkeypatch, cache, "planned")
    for rows in (7, 33, 2, 64):
        results(name, random("cpu", rows, FEATURES), w, labels("cpu", rows))
    assert not plans


@pytest.mark.parametrize("classes", [3, 40, 3000])
def test_a_plan_for_more_rows_touches_none_of_them(stream, classes):
    memory, target = random(stream.device, 70, classes), torch.ones(70, device=stream.device).long()
    before, logits = memory.detach().clone(), memory * 1
    loss = cross_entropy(logits[:5], target[:5], inplace=True)
    torch.testing.assert_close(loss, functional.cross_entropy(before[:5], target[:5]))
    (2 * loss).backward()
    assert (logits[5:].equal(before[5:]), logits[:5].equal(before[:5])) == (True, False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("ignored", [0, 0.7])
def test_a_sum_in_bfloat16_is_nearly_as_close_as_torchs(monkeypatch, device, ignored):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    for name in ("HOST", "CARD"):
        monkeypatch.setattr(chunks, name, chunks.Tuning(2**30, 16, 16))
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 64, generator=generator).to(device) for rows in (512, 1000))
    x, w = x.bfloat16().requires_grad_(), (w * 3 / 8).bfloat16().requires_grad_()
    target = torch.multinomial((x @ w.T).float().softmax(1).cpu(), 1, generator=generator)[:, 0]
    target = target.masked_fill(torch.rand(512, generator=generator) < ignored, -100).to(device)
    wide = x.double(), w.double()
    exact = torch.autograd.grad(functional.cross_entropy(wide[0] @ wide[1].T, target), wide)
    plain = torch.autograd.grad(functional.cross_entropy((x @ w.T).float(), target), (x, w))
    ours = torch.autograd.grad(linear_cross_entropy(x, w, target), (x, w))
    for true, theirs, own in zip(exact, plain, ours, strict=True):
        assert (own - true).norm() < 1.5 * (theirs - true).norm()
