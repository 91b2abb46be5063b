"""Run by test_many_machines.py on each rank: rules and formats under FSDP2, against one process.

Each run leaves checkpoints in the folder, and loads those that runs on other ranks have left.
"""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from streams import OnTheCpu
from support import can_offload, counted, own_rule
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import clopt
import clopt.torch
from clopt._ops import iteration, orthogonalize
from clopt.torch._backends import products
from clopt.torch._sharding import roll_call
from clopt.torch._sharding.groups import Group

FOLDER, DEVICE, BACKEND, *SHAPE = sys.argv[1:]
if DEVICE == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group(BACKEND, timeout=timedelta(seconds=300))
RANK, RANKS, FOLDER = dist.get_rank(), dist.get_world_size(), Path(FOLDER)
MESH = init_device_mesh(
    DEVICE, tuple(map(int, SHAPE)), mesh_dim_names=("copies", "shards")[-len(SHAPE) :]
)
orthogonalize._MAX_PER_BATCH, iteration._LEAST_SAVED = 1000, 0  # several rounds, of both kinds

# Parts that are uneven, empty and of one row, and rows that are and are not whole blocks.
LAYERS = [[(13, 64), (13,)], [(1, 37), (2, 9), (1,)], [(70, 11), (5, 6, 8)], [(9, 24), (24, 24)]]

CLIPS = {"max_grad_norm": 1.0}
HALF_PRECISION = products.TorchProducts(torch.device(DEVICE)).dtype(None, clopt._dtypes.FLOAT32)
MUON_ERROR = 0.05 if HALF_PRECISION.itemsize == 2 else 1e-4

# The class, its options, and how far the weights' movement may be from that of one process.
CASES = {
    "muon": ("Muon", {"stacked": True, **CLIPS}, MUON_ERROR),
    "muon-flat-int8": ("Muon", {"stacked": False, "state_dtype": "int8"}, 0.05 + MUON_ERROR),
    "lamb": ("LAMB", CLIPS, 1e-4),
    "lars": ("LARS", {"lr": 20.0}, 1e-4),
    "adafactor": ("Adafactor", {}, 1e-4),
    "caution": ("AdamW", {"caution": True}, 1e-4),
    "float16": ("AdamW", {"state_dtype": "float16"}, 1e-3),
    "int8": ("AdEMAMix", {"state_dtype": "int8"}, 0.05),
    "bfloat16": ("AdamW", {"master_bits": 24, "state_dtype": "int8"}, 0.1),
    "int4": ("AdamW", {"state_dtype": "int4"}, 0.2),
}


class Layer(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for k, shape in enumerate(shapes):
            self.register_parameter(f"w{k}", nn.Parameter(torch.randn(shape)))

    def forward(self, total, noise):
        for w in self.parameters():
            signal = torch.randn(w.shape, generator=noise).to(w.device)
            total = total + (w * signal + 0.1 * w * w).sum()
        return total


class Model(nn.Sequential):
    def forward(self, step):
        total, noise = torch.zeros((), device=DEVICE), torch.Generator().manual_seed(step)
        for layer in self:
            total = layer(total, noise)
        return total


def dtype_of(case):
    return torch.bfloat16 if case == "bfloat16" else torch.float32


def model_of(sharded=True, layers=LAYERS, dtype=torch.float32, **sharding):
    torch.manual_seed(0)
    model = Model(*map(Layer, layers)).to(DEVICE, dtype)
    for module in [*model, model] if sharded else ():
        fully_shard(module, mesh=MESH, **sharding)
    return model


def make(case, model=None, **changes):
    kind, options, _ = CASES[case]
    model = model or model_of(dtype=dtype_of(case))
    return model, getattr(clopt.torch, kind)(model.parameters(), **{"lr": 0.05} | options | changes)


def gathered(tensor):
    """By way of the host: with gloo, `full_tensor` crashes on a CUDA tensor."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach().cpu().clone()
    group, part = MESH.get_group("shards"), tensor.detach().to_local().cpu()
    dist.all_gather_object(parts := [None] * group.size(), part, group)
    if (cut := tensor.placements[-1]).is_replicate():
        assert all(map(part.equal, parts))
        return part
    return torch.cat(parts, cut.dim)


def weights(model):
    return list(map(gathered, model.parameters()))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return weights(model)


def require_near(got, wanted, start, bound, note):
    """A tensor of a few numbers is held to a looser bound, as its error has no average."""
    for a, b, zero in zip(got, wanted, start, strict=True):
        size = (b - zero).norm().clamp(min=0.05)
        assert (a - b).norm() <= bound * size * (1 if b.numel() > 30 else 3), (note, b.shape)


def require_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def require_same_moments(got, wanted, case):
    """Narrow state is rounded again, unless its rows are whole blocks."""
    for own, its in zip(got, wanted, strict=True):
        is_exact = "state_dtype" not in CASES[case][1] or its.shape == (13, 64)
        error = (own - its).norm() / its.norm()
        assert error <= (0 if is_exact else 2 * CASES[case][2]), (case, its.shape, error)


def state_of(model, optimizer):
    return dict(
        zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True)
    )


def loaded(case, folder):
    model, optimizer = make(case)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, **state)
    return model, optimizer


def moments(optimizer):
    state = optimizer.state_dict(portable=True)["state"]
    return [gathered(entry[key]) for entry in state.values() for key in sorted(entry)]


def matches_one_process_and_resumes(case):
    start, bound = weights(alone := model_of(False, dtype=dtype_of(case))), CASES[case][2]
    wanted = train(*make(case, alone, state_dtype=None), range(6))
    train(*(first := make(case)), range(3))
    folder, saved = FOLDER / f"{case}@{'x'.join(SHAPE)}", moments(first[1])
    dcp.save(state_of(*first), checkpoint_id=folder)
    if RANK == 0:
        torch.save(saved, folder / "moments.pt")
    require_near(got := train(*first, range(3, 6)), wanted, start, bound, case)
    require_equal(train(*loaded(case, folder), range(3, 6)), got)
    for other in sorted(set(FOLDER.glob(f"{case}@*")) - {folder}):
        model, optimizer = loaded(case, other)
        assert optimizer.steps == 3
        require_same_moments(moments(optimizer), torch.load(other / "moments.pt"), case)
        require_near(train(model, optimizer, range(3, 6)), wanted, start, bound, other)
        print("resharded", flush=True)


def narrow_state_is_narrow_and_travels_whole():
    train(*(first := make("int4")), range(2))
    own = sum(p.to_local().numel() for p in first[0].parameters())
    assert first[1].state_nbytes < 1.125 * own + 12 * len(list(first[0].parameters()))
    (theirs := torch.optim.AdamW(first[0].parameters())).load_state_dict(first[1].state_dict())
    with pytest.raises(TypeError):  # It must not take the codes for moments.
        theirs.step()
    if (DEVICE, BACKEND) == ("cuda", "gloo"):
        return
    for case in ("int4", "int8", "adafactor"):
        train(*(first := make(case)), range(2))
        options = StateDictOptions(full_state_dict=True)
        whole = get_optimizer_state_dict(*first, options=options)
        set_optimizer_state_dict(*(twin := make(case)), copy.deepcopy(whole), options=options)
        require_equal(moments(twin[1]), wanted := moments(first[1]))
        (alone := make(case, model_of(False))[1]).load_state_dict(whole)
        require_same_moments(moments(alone), wanted, case)

    train(*(alone := make("muon-flat-int8", model_of(False))), range(2))
    whole, options = get_optimizer_state_dict(*alone), StateDictOptions(full_state_dict=True)
    with pytest.raises(clopt.CheckpointError, match=r"not sharded.*state_dtype to None"):
        set_optimizer_state_dict(*make("muon-flat-int8"), whole, options=options)
    for group in alone[1].param_groups:
        group["state_dtype"] = None
    twin = make("muon-flat-int8", state_dtype=None)
    set_optimizer_state_dict(*twin, get_optimizer_state_dict(*alone), options=options)
    twin[1].param_groups[0]["state_dtype"] = "int8"
    for own, its in zip(moments(twin[1]), moments(alone[1]), strict=True):
        assert (own - its).norm() <= 0.05 * its.norm()


def columns_may_be_cut_too():
    layers, by_columns = (
        [[(5, 12), (2, 7, 24)]],
        {"shard_placement_fn": lambda p: Shard(p.ndim - 1)},
    )
    for case in ("muon", "adafactor", "int4"):
        start = weights(alone := model_of(False, layers))
        wanted = train(*make(case, alone, state_dtype=None), range(3))
        train(*(sharded := make(case, model_of(True, layers, **by_columns))), range(2))
        sharded[1].load_state_dict(sharded[1].state_dict())
        require_near(train(*sharded, [2]), wanted, start, CASES[case][2], case)


def a_users_rule_sums_after_the_iteration():
    rule = """
    {% if matrix %}real o = orthogonalize(g);{% else %}real o = g;{% endif %}
    {% per tensor %}scalar size = norm(o) / fan_out();
    {% per element %}p -= lr * o / size;
    """
    (folder := FOLDER / f"rule-{RANK}").mkdir(exist_ok=True)
    kind = clopt.torch.adapt(own_rule(folder, rule, {"stacked": clopt.Hyper(True)}))
    start = weights(model_of(False))
    got, wanted = (train(m, kind(m.parameters()), [0]) for m in (model_of(), model_of(False)))
    require_near(got, wanted, start, MUON_ERROR, "a user's rule")


def each_matrix_is_orthogonalized_once(patch):
    if DEVICE == "cpu" and not can_offload():
        return  # A GPU's OpenCL driver then does the products, and this counts only torch's.
    done, sent = [], []
    multiply, exchange = products._multiply, dist.all_to_all_single

    def counting(device, run, tensors):
        done.append(len(tensors["source"]))
        return multiply(device, run, tensors)

    def sending(coming, going, *others, **options):
        sent.append(going.nbytes)
        return exchange(coming, going, *others, **options)

    patch.setattr(products, "_multiply", counting)
    patch.setattr(dist, "all_to_all_single", sending)
    train(*make("muon", model_of(layers=[[(16, 16)] * 24]), ns_steps=1), [0])
    assert sum(done) == 24 // RANKS
    assert 0 < len(sent) <= 2 * -(-sum(done) // 3)  # A batch has room for three.
    sent.clear()
    train(*make("muon", model_of(layers=[[(5, 8, 8)]])), [0])
    assert not sent


def an_infinity_on_one_rank_skips_on_all():
    for case in ("muon", "lamb"):
        before = train(*(run := make(case)), [0])
        run[0](1).backward()
        if RANK == RANKS - 1:
            run[0][0].w0.grad.to_local()[0, 0] = torch.inf
        run[1].step()
        assert run[1].last_step.skipped
        require_equal(weights(run[0]), before)
        require_equal(train(*run, [2]), train(*make(case), [0, 2]))


def a_refusal_on_one_rank_is_one_on_all():
    for case, options in (("muon", {}), ("adafactor", {}), ("int4", CLIPS)):
        model, optimizer = make(case, **options)
        wanted = train(*make(case, **options), [0, 1])
        for step in (0, 1):  # A first step makes its plan, and a later one has it.
            optimizer.zero_grad()
            model(step).backward()
            optimizer.param_groups[0]["lr"] = -1.0 if RANK == 1 else 0.05
            with pytest.raises(
                ValueError if RANK == 1 else clopt.Error,
                match="lr must" if RANK == 1 else "another rank refused",
            ):
                optimizer.step()
            optimizer.param_groups[0]["lr"] = 0.05
            optimizer.step()
        require_equal(weights(model), wanted)
    model, optimizer = make("muon")
    model(0).backward()
    if RANK == 0:
        model[0].w0.grad = None
    with pytest.raises(clopt.Error, match="ranks differ"):
        optimizer.step()


def a_first_step_is_refused_on_all_ranks_after_meta():
    with torch.device("meta"):
        model = fully_shard(Model(Layer([(8, 8)])), mesh=MESH)
    optimizer = clopt.torch.Muon(model.parameters())
    nn.init.ones_(model.to_empty(device=DEVICE)[0].w0)
    model(0).backward()
    optimizer.param_groups[0]["momentum"] = -1.0 if RANK == 1 else 0.9
    with pytest.raises((ValueError, clopt.Error), match=r"momentum must|another rank refused"):
        optimizer.step()


def the_roll_call_keeps_out_of_the_groups_own_gloo(patch):
    """`async_save` uses that from another thread."""
    run = make("int4", **CLIPS)
    reductions = counted(patch, dist, "all_reduce")
    train(*run, [0])
    assert not [call for call in reductions if call[0].dtype == torch.int64]


def the_root_module_sees_the_average():
    def losses(sharded):
        model = model_of(False)
        model, optimizer = make(
            "caution", fully_shard(model, mesh=MESH) if sharded else model, ema_decay=0.9
        )
        train(model, optimizer, range(2))
        with torch.no_grad():
            before = model(0)
            with optimizer.averaged():
                inside = model(0)
            return before, inside, model(0)

    torch.testing.assert_close(losses(True), losses(False))


def gradient_release():
    releases = {"gradient_release": True, "max_grad_norm": None}
    for case in ("muon", "lamb", "adafactor", "int4"):
        wanted = train(*make(case, max_grad_norm=None), range(3))
        model, optimizer = make(case, **releases)
        start = weights(model)
        model(0).backward()
        assert not all(map(torch.equal, weights(model), start))
        optimizer.step()
        # Sums over three ranks depend on their place in a message.
        bound = 0 if case == "int4" else CASES[case][2]
        require_near(train(model, optimizer, [1, 2]), wanted, start, bound, case)

    (plain := model_of(False))(0).backward()
    model, optimizer = make("int4", **releases)
    model(0).backward()
    grad = model[-1].w1.grad
    squares = grad.to_local().norm().square()
    dist.all_reduce(squares, group=MESH.get_group("shards"))
    torch.testing.assert_close(squares.sqrt(), plain[-1].w1.grad.norm())
    if (DEVICE, BACKEND) != ("cuda", "gloo"):
        norms = [nn.utils.clip_grad_norm_(m.parameters(), torch.inf) for m in (model, plain)]
        torch.testing.assert_close(norms[0].full_tensor(), norms[1])
    for use in (lambda: grad.mul_(0.5), lambda: model(1).backward()):
        with pytest.raises(clopt.Error, match="gradient_release"):
            use()

    runs = [make("int4"), make("int4", **releases)]
    for model, optimizer in runs:
        for step in range(2):
            optimizer.zero_grad(set_to_none=False)
            with optimizer.accumulating():
                model(step).backward()
            model(step + 5).backward()
            optimizer.step()
    require_equal(*(weights(model) for model, _ in runs))
    dcp.save(state_of(*runs[1]), checkpoint_id=FOLDER / f"release-{RANKS}")
    require_equal(train(*loaded("int4", FOLDER / f"release-{RANKS}"), [3]), train(*runs[1], [3]))

    if RANKS > 1:
        model, optimizer = make("int4", **releases)
        optimizer.param_groups[0]["lr"] = -1.0 if RANK == 1 else 0.05
        with pytest.raises((ValueError, clopt.Error), match=r"lr must|another rank refused"):
            model(0).backward()


def tensor_parallel_too():
    """Two axes of a mesh cut the weight, either along two of its axes, or twice along one."""
    mesh = init_device_mesh(DEVICE, (2, 2))
    start, grad = torch.randn(2, 12, 7, generator=torch.Generator().manual_seed(0))
    for kind in (clopt.torch.Muon, clopt.torch.Adafactor):
        (alone := nn.Parameter(start.clone())).grad = grad
        kind([alone], 0.1).step()
        for cuts in ([Shard(0), Shard(1)], [Shard(0), Shard(0)]):
            param = nn.Parameter(distribute_tensor(start.clone(), mesh, cuts))
            param.grad = distribute_tensor(grad, mesh, cuts)
            kind([param], 0.1).step()
            require_near([param.full_tensor()], [alone], [start], MUON_ERROR, cuts)
    with pytest.raises(ValueError, match="cannot be gathered"):
        clopt.torch.Muon([nn.Parameter(distribute_tensor(start[:7], mesh, cuts))])


def in_16_bits(patch):
    """As on NVIDIA's cards: parts travel in bfloat16, and long matrices' results in float16."""
    start, wanted = weights(model_of(False)), train(*make("muon", model_of(False)), range(2))
    patch.setattr(products, "_has_bfloat16", lambda _: True)
    patch.setattr(products.TorchProducts, "dtype_of_runs", products.Products.dtype_of_runs)
    patch.setattr(products, "_LEAST_BLOCK", 8)
    require_near(train(*make("muon"), range(2)), wanted, start, 0.05, "16 bits")


def offloaded(patch):
    """Through a stream, with pinned state, and then through copies."""
    wanted, start = train(*make("muon"), range(2)), weights(model_of(False))
    queue = clopt._devices.choice.cpu_queue() if can_offload() else None
    if queue:
        got = train(*make("muon", offload=True, queue=queue), range(2))
        require_near(got, wanted, start, 0.05, "copies")
    if DEVICE == "cpu" and queue:
        OnTheCpu(patch, "cpu-shape")
    if DEVICE == "cuda" or queue:
        require_near(train(*make("muon", offload=True), range(2)), wanted, start, 0.05, "pinned")


for name in CASES:
    matches_one_process_and_resumes(name)
narrow_state_is_narrow_and_travels_whole()
columns_may_be_cut_too()
a_users_rule_sums_after_the_iteration()
an_infinity_on_one_rank_skips_on_all()
if RANKS == 1:  # A step needs no roll call, but this back end must be able to take one.
    assert roll_call._worst({Group(dist.group.WORLD): True}, 2, 7) == 2
else:
    a_refusal_on_one_rank_is_one_on_all()
    a_first_step_is_refused_on_all_ranks_after_meta()
if RANKS == 4 and DEVICE == "cpu":
    tensor_parallel_too()
the_root_module_sees_the_average()
gradient_release()
for check in (
    each_matrix_is_orthogonalized_once,
    the_roll_call_keeps_out_of_the_groups_own_gloo,
    in_16_bits,
    offloaded,
):
    with pytest.MonkeyPatch.context() as monkeypatch:
        check(monkeypatch)
dist.barrier()
print("passes", flush=True)
os._exit(0)  # gloo's threads may abort the process if they free a tensor while Python shuts down.
