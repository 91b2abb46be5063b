"""Sparse gradients and complex weights, through torch."""

import copy

import pytest
import torch
from streams import stream  # noqa: F401
from support import can_offload
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import clopt
import clopt.torch
from clopt._devices.choice import cpu_queue

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Recommender(nn.Module):
    def __init__(self, device="cpu", dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(50, 32, sparse=True, padding_idx=0)
        self.items = nn.EmbeddingBag(70, 32, sparse=True)
        self.head = nn.Linear(32, 1)
        self.to(device, dtype)

    def forward(self, step):
        ids = torch.randint(50, (3 + 5 * step, 4), generator=torch.Generator().manual_seed(step))
        ids = ids.to(self.head.weight.device)
        return self.head(self.users(ids[:, 0]) * self.items(ids)).square().mean()

    def tables(self):
        return [self.users.weight, self.items.weight]


def train(model, optimizer, steps, passes=1):
    for step in steps:
        model.zero_grad(set_to_none=step % 2 == 0)
        for extra in range(passes):
            model(step + extra).backward()
        optimizer.step()
    return [param.detach().float().cpu().clone() for param in model.parameters()]


def started(module, name, device="cpu", dtype=torch.float32, **options):
    model = Recommender(device, dtype)
    params = model.tables() if name == "SparseAdam" else model.parameters()
    return model, getattr(module, name)(params, 0.05, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"maximize": True}),
        ("Adagrad", {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
        ("SparseAdam", {"eps": 1e-3}),
    ],
)
def test_agrees_with_torch_and_exchanges_state(stream, name, options):
    wanted = train(*started(torch.optim, name, dtype=torch.float64, **options), range(6), 2)
    for first, second in ((clopt.torch, torch.optim), (torch.optim, clopt.torch)):
        train(*(earlier := started(first, name, stream.device, **options)), range(3), 2)
        model, optimizer = started(second, name, stream.device)
        model.load_state_dict(earlier[0].state_dict())
        optimizer.load_state_dict(copy.deepcopy(earlier[1].state_dict()))
        assert_close(train(model, optimizer, range(3, 6), 2), wanted, rtol=1e-4, atol=1e-4)


LAZY = {"lazy": True, "weight_decay": 0.1, "state_dtype": "int8"}


def test_release_and_offload_give_the_same_bits(stream):
    wanted = train(*started(clopt.torch, "AdamW", stream.device, **LAZY), range(4))
    for options in ({"gradient_release": True}, {"offload": True, "gradient_release": True}):
        got = train(*started(clopt.torch, "AdamW", stream.device, **LAZY, **options), range(4))
        assert_close(got, wanted, rtol=0, atol=0)


def test_through_copies_and_on_a_device_with_its_own_memory(host_memory):
    wanted = train(*started(torch.optim, "Adagrad"), range(3))
    ways = [{"queue": host_memory}] + [
        {"offload": True, "queue": cpu_queue()} for _ in range(can_offload())
    ]
    for options in ways:
        got = train(*started(clopt.torch, "Adagrad", **options, max_grad_norm=1e9), range(3))
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_weight_takes_either_kind_of_gradient_at_any_step():
    ours, theirs = (nn.Parameter(torch.zeros(4, 2)) for _ in range(2))
    optimizers = clopt.torch.Adagrad([ours], 0.1), torch.optim.Adagrad([theirs], 0.1)
    grad = torch.tensor([[0.0, 0], [1, 2], [0, 0], [3, 0]])
    for each in (grad.to_sparse(1), grad, None, grad.to_sparse(1), None, grad.to_sparse(), grad):
        ours.grad = theirs.grad = each
        for optimizer in optimizers:
            optimizer.step()
        assert_close(ours, theirs)


def test_clipping_takes_one_norm_and_a_new_count_does_not_wait(stream):
    model, optimizer = started(clopt.torch, "AdamW", stream.device, lazy=True, max_grad_norm=0.1)
    train(model, optimizer, [0, 2])
    builds = clopt.cache_info().builds
    optimizer.zero_grad()
    model(30).backward()
    with stream.busy():
        optimizer.step()
    wanted = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
    assert optimizer.last_step.grad_norm == pytest.approx(wanted.item(), rel=1e-5)
    assert clopt.cache_info().builds == builds


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def test_a_graph_replays_its_own_count(stream):
    weight = torch.zeros(9, 2, device=stream.device, requires_grad=True)
    optimizer = clopt.torch.SGD([weight], 1.0, capturable=True)
    weight.grad = held = sparse([[1, 1]], torch.ones(2, 2), (9, 2)).to(stream.device)
    optimizer.step()
    replay = stream.capture(optimizer.step)
    weight.grad = sparse([[3] * 500], torch.ones(500, 2), (9, 2)).to(stream.device)
    optimizer.step()
    held._indices()[0, 1] = 8
    replay()
    assert weight[:, 0].tolist() == [0, -3, 0, -500, 0, 0, 0, 0, -1]
    held._indices()[0, 1] = 9
    replay()
    with pytest.raises(IndexError, match="index number 1"):
        optimizer.state_dict()


@pytest.mark.parametrize("indices", [[[1, 4]], [[1, 0], [0, 2]]])
def test_a_stray_index_is_refused_on_the_host(indices):
    weight = torch.zeros(4, 2, requires_grad=True)
    weight.grad = sparse(
        indices, torch.ones(2, 2)[:, 0] if indices[1:] else torch.ones(2, 2), (4, 2)
    )
    with pytest.raises(ValueError, match=r"grads\[0\] has the index"):
        clopt.torch.SGD([weight]).step()
    assert not weight.any()


@pytest.mark.parametrize("indices", [[[1, 4]], [[1, 0], [0, 2]]])
def test_a_stray_index_on_a_card_is_left_out_and_reported(stream, indices):
    memory = torch.zeros(5, 2, device=stream.device)
    values = torch.ones(2, 2)[:, 0] if indices[1:] else torch.ones(2, 2)
    (weight := memory[:4]).grad = sparse(indices, values, (4, 2)).to(stream.device)
    (optimizer := clopt.torch.SGD([weight], 1.0)).step()
    assert memory.tolist() == [[0, 0], [-1, 0 if indices[1:] else -1], [0, 0], [0, 0], [0, 0]]
    with pytest.raises(clopt.Error, match=r"index number 1 of grads\[0\]"):
        optimizer.step()
    assert optimizer.steps == 1


def test_what_is_refused():
    model = Recommender()
    model(0).backward()
    with pytest.raises(ValueError, match=r"grads\['users.weight'\] is sparse.*lazy=True"):
        clopt.torch.AdamW(model.named_parameters()).step()
    with pytest.raises(RuntimeError, match=r"grads\[2\] is dense.*lazy=True"):
        clopt.torch.SparseAdam(model.parameters()).step()
    with pytest.raises(TypeError, match="max_grad_norm"):
        clopt.torch.clip_grad_norm_(model.parameters(), 1)
    assert not hasattr(clopt, "SparseAdam")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_lazy_goes_through_a_distributed_checkpoint(tmp_path):
    train(*(first := started(clopt.torch, "AdamW", **LAZY)), range(2))
    checkpoint.save(get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    model, optimizer = started(clopt.torch, "AdamW", state_dtype="int8")
    checkpoint.load(saved := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, saved)
    model.load_state_dict(first[0].state_dict())
    assert_close(train(model, optimizer, [2]), train(*first, [2]), rtol=0, atol=0)


class Spectral(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 16)
        self.filter = nn.Parameter(torch.randn(16, 3, dtype=torch.complex64).T)
        self.shift = nn.Parameter(torch.randn(1, dtype=torch.complex64))
        self.to(device)

    def forward(self, step):
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(step)).to(self.shift.device)
        return (self.first(x) * self.filter.conj() + self.shift).abs().square().mean()


def spectral(module, device="cpu", name="AdamW", **options):
    return (model := Spectral(device)), getattr(module, name)(model.parameters(), 0.05, **options)


def weights_after(model, optimizer, steps, clip=None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        if clip:
            clip(model.parameters(), 0.1)
        optimizer.step()
    return [param.detach().cpu().clone() for param in model.parameters()]


def test_complex_weights_beside_real_ones_exchange_state_with_torch(stream):
    clip = nn.utils.clip_grad_norm_
    wanted = weights_after(*spectral(torch.optim, amsgrad=True), range(6), clip)
    model, ours = spectral(clopt.torch, stream.device, amsgrad=True, max_grad_norm=0.1)
    weights_after(model, ours, range(2))
    assert ours.state[model.filter]["exp_avg"].dtype == torch.complex64
    ours.state[model.filter]["exp_avg"] = ours.state[model.filter]["exp_avg"].clone()
    weights_after(model, ours, [2])
    (theirs := torch.optim.AdamW(model.parameters())).load_state_dict(ours.state_dict())
    weights_after(model, theirs, [3], clip)
    (ours := clopt.torch.AdamW(model.parameters())).load_state_dict(theirs.state_dict())
    assert_close(weights_after(model, ours, [4, 5], clopt.torch.clip_grad_norm_), wanted)


def test_complex_weights_with_narrow_state_an_average_and_release():
    options = {"state_dtype": "int8", "ema_decay": 0.0}
    wanted = weights_after(*spectral(clopt.torch, **options), range(4))
    assert_close(wanted, weights_after(*spectral(torch.optim), range(4)), rtol=0, atol=0.02)
    model, optimizer = spectral(clopt.torch, **options, gradient_release=True)
    weights_after(model, optimizer, range(2))
    assert model.filter.grad.norm().dtype == torch.float32
    portable = optimizer.state_dict(portable=True)["state"][0]["exp_avg"]
    assert (portable.dtype, portable.shape) == (torch.complex64, (3, 16))
    model, optimizer = copy.deepcopy((model, optimizer))
    assert_close(weights_after(model, optimizer, [2, 3]), wanted, rtol=0, atol=0)
    assert_close(optimizer.ema(), wanted)


def test_a_complex_table_takes_sparse_gradients():
    weight = torch.zeros(3, 2, dtype=torch.complex64, requires_grad=True)
    weight.grad = sparse([[2, 2]], torch.tensor([[1 + 2j, 3j], [1, 1j]]), (3, 2))
    clopt.torch.SGD([weight], 1.0).step()
    assert weight.tolist() == [[0, 0], [0, 0], [-2 - 2j, -4j]]


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "SparseAdam"])
def test_rules_for_real_matrices_refuse_complex_ones(name):
    with pytest.raises(ValueError, match=rf"params\[0\] is complex, which {name} does not take"):
        spectral(clopt.torch, name=name)


def test_a_complex_vector_is_no_matrix():
    ours, theirs = (torch.ones(3, dtype=torch.complex64, requires_grad=True) for _ in range(2))
    ours.grad = theirs.grad = torch.tensor([1 + 2j, -3j, 4])
    clopt.torch.Muon([ours], 0.1).step()
    torch.optim.AdamW([theirs], 0.1, (0.9, 0.95), weight_decay=0.1).step()
    assert_close(ours, theirs)
    ours.grad = torch.tensor([3j, 0, 4]).conj()
    assert clopt.torch.clip_grad_norm_(ours, 1) == 5
    assert_close(ours.grad.resolve_conj(), torch.tensor([-0.6j, 0, 0.8]))
    with pytest.raises(ValueError, match="complex, so norm_type must be 2"):
        clopt.torch.clip_grad_norm_(ours, 1, norm_type=1)
