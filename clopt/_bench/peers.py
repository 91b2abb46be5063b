"""Each workload as torch and its neighbours run it, on the same processor."""

import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import pyopencl as cl
import torch

from clopt._bench.ours import Trial, traffic
from clopt._bench.workloads import ALL_BFLOAT16, SEVEN_BYTES, Loss, Shapes, Step, Table
from clopt._devices.choice import cpu_queue
from clopt._devices.profile import is_cpu
from clopt._errors import DeviceError
from clopt.torch._backends.stream import card_at
from clopt.torch._backends.vendors import VENDORS, cards

Run = Callable[[], object]


def torch_device(device: cl.Device) -> torch.device | None:
    """The same processor as torch knows it, if it does."""
    if is_cpu(device):
        return torch.device("cpu")
    for card in cards():
        properties = module_of(card).get_device_properties(card)
        # AMD's OpenCL names a card by its architecture.
        if device.name in (properties.name, getattr(properties, "gcnArchName", None)):
            return card
    return None


def module_of(card: torch.device) -> Any:
    """`torch.cuda` or `torch.xpu`."""
    return VENDORS[card.type].module


def facts(card: torch.device) -> dict[str, str]:
    return card_at(card).facts


def copy(card: torch.device, shapes: Shapes) -> Trial:
    """A large copy by torch, which is the ceiling where there is no OpenCL queue."""
    source = torch.randn(sum(map(math.prod, shapes)), device=card)
    return Trial(partial(source.clone().copy_, source), waiter(card), 2 * source.nbytes)


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and bool(find_spec("liger_kernel"))


def version() -> str:
    return str(torch.__version__)


def waiter(device: torch.device) -> Run:
    return (
        partial(module_of(device).synchronize, device) if device.type in VENDORS else lambda: None
    )


def trials(device: torch.device, workload: Step | Loss | Table, compiles: bool) -> dict[str, Trial]:
    wait = waiter(device)
    if device.type in VENDORS:
        module_of(device).set_device(device)
        module_of(device).empty_cache()
    if isinstance(workload, Table):
        return _tables(device, workload, wait)
    if workload.through == "graph" and device.type != "cuda":
        return {}
    if workload.through == "offload" and device.type == "cpu" and not _cpu_queue():
        return {}
    compiles &= workload.compiled
    if isinstance(workload, Step):
        runs = _steps(device, workload, compiles)
    else:
        runs = _losses(device, workload, compiles)
    found = {name: Trial(run, wait) for name, run in runs}
    if isinstance(workload, Step) and workload.through:
        found["clopt"] = _adapted(device, workload, wait)
        if workload.through == "offload" and device.type != "cpu" and (queue := _cpu_queue()):
            found["clopt through copies"] = _adapted(device, workload, wait, queue)
    return found


def _tables(device: torch.device, table: Table, wait: Run) -> dict[str, Trial]:
    shape = table.rows, table.width
    torch.sparse.check_sparse_tensor_invariants.disable()  # Else torch's optimizers warn.

    def gradient() -> torch.Tensor:
        """As the backward pass of `nn.Embedding(sparse=True)` makes it."""
        chance = torch.rand(1, table.lookups, dtype=torch.float64, device="cpu")
        rows = (table.rows + 1) ** chance - 1 if table.zipf else table.rows * chance
        values = torch.randn(table.lookups, table.width, device=device)
        return torch.sparse_coo_tensor(rows.long().to(device), values, shape)

    def trial(kind: Any) -> Trial:
        param, turns = torch.zeros(shape, device=device, requires_grad=True), cycle(gradients)
        return Trial(kind([param]).step, wait, 0, lambda: setattr(param, "grad", next(turns)))

    gradients = [gradient() for _ in range(3)]
    return {
        "clopt": trial(importlib.import_module("clopt.torch").SparseAdam),
        "torch SparseAdam": trial(torch.optim.SparseAdam),
        "torch Adagrad": trial(torch.optim.Adagrad),
    }


def _cpu_queue() -> cl.CommandQueue | None:
    try:
        return cpu_queue()
    except DeviceError:
        return None


def _adapted(
    device: torch.device, step: Step, wait: Run, queue: cl.CommandQueue | None = None
) -> Trial:
    params = _params(device, step)
    kind = getattr(importlib.import_module("clopt.torch"), step.optimizer)
    in_graph = step.through == "graph"
    own = {"offload": step.through == "offload", "capturable": in_graph, "queue": queue}
    optimizer = kind(params, **own, **step.options)
    nbytes = traffic(step, optimizer.state_nbytes)
    if step.saved:
        optimizer.state_dict()
    if in_graph:
        optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        return Trial(graph.replay, wait, nbytes, lambda: optimizer)  # That keeps its memory.
    spares = [torch.randn_like(param).mul_(1e-3) for param in params]

    def move_gradients() -> None:
        """Each backward pass makes new ones, so nothing of the last step can be reused."""
        for index, spare in enumerate(spares):
            spares[index], params[index].grad = params[index].grad, spare  # type: ignore[assignment]

    return Trial(optimizer.step, wait, nbytes, move_gradients)


def _params(device: torch.device, step: Step) -> list[torch.Tensor]:
    dtype = getattr(torch, step.dtype)
    params = [torch.randn(shape, device=device, dtype=dtype).mul_(0.02) for shape in step.shapes]
    for param in params:
        param.requires_grad_().grad = torch.randn_like(param).mul_(1e-3)
    return params


def _steps(device: torch.device, step: Step, compiles: bool) -> Iterator[tuple[str, Run]]:
    # FlashOptim is bound by the host, so only a step through torch is its like.
    alike = step.options == SEVEN_BYTES and step.through
    if alike and device.type == "cuda" and find_spec("flashoptim"):
        from flashoptim import FlashAdamW

        yield "FlashOptim", FlashAdamW(_params(device, step)).step
    options = {} if step.options == ALL_BFLOAT16 else dict(step.options)
    max_norm = options.pop("max_grad_norm", None)
    if step.through:  # It is what a user of torch would otherwise have.
        options.pop("state_dtype", None)
    kind: Any = getattr(torch.optim, step.optimizer, None)
    narrow = step.dtype != "float32" and step.options != ALL_BFLOAT16
    if kind is None or narrow or step.shifted or options.keys() & {"state_dtype", "caution"}:
        return

    def optimizer_step(**form: bool) -> Run:
        params = _params(device, step)
        optimizer = kind(params, **options, **form)

        def run() -> None:
            if max_norm:
                torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=True)
            optimizer.step()

        return run

    forms = inspect.signature(kind).parameters
    if "fused" in forms and _runs(fused := optimizer_step(fused=True)):
        yield "torch fused", fused
    if "foreach" not in forms:
        yield "torch", optimizer_step()
    elif step.name == step.optimizer or "fused" not in forms:
        yield "torch foreach", optimizer_step(foreach=True)
    if compiles:
        yield "torch.compile", torch.compile(optimizer_step())


def _runs(run: Run) -> bool:
    """torch fuses some optimizers on some devices only, and says so at the first step."""
    try:
        run()
    except RuntimeError:
        return False
    return True


def _losses(device: torch.device, loss: Loss, compiles: bool) -> Iterator[tuple[str, Run]]:
    shape = loss.rows, loss.classes, *loss.pixels
    logits = torch.randn(shape, device=device, dtype=getattr(torch, loss.dtype))
    targets = torch.randint(loss.classes, (loss.rows, *loss.pixels), device=device)
    logits.requires_grad_()

    def with_gradient(function: Any) -> Run:
        return lambda: torch.autograd.grad(function(logits, targets), logits)

    yield "torch", with_gradient(torch.nn.functional.cross_entropy)
    if compiles:
        yield "torch.compile", with_gradient(torch.compile(torch.nn.functional.cross_entropy))
    with_liger = has_liger(device) and not loss.pixels
    if loss.through:
        yield "clopt", with_gradient(importlib.import_module("clopt.torch").cross_entropy)
    if with_liger and loss.through:
        from liger_kernel.transformers.functional import liger_cross_entropy

        own = logits.detach().clone().requires_grad_()  # It overwrites them.
        yield "Liger", lambda: torch.autograd.grad(liger_cross_entropy(own, targets), own)
    elif with_liger:
        from liger_kernel.ops.cross_entropy import cross_entropy_forward

        # Its forward pass alone, which leaves the gradient in the place of the logits.
        scratch = logits.detach().clone().requires_grad_()
        arguments = (scratch, targets, None, -100, 0.0, 0.0, "mean", None, False)
        yield "Liger", lambda: cross_entropy_forward(*arguments)
