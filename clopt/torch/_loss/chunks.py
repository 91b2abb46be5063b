"""The one loop of the output layer: for each chunk of rows, torch's products around a head."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from clopt.torch._backends import table
from clopt.torch._loss import kernels
from clopt.torch._loss.counting import Count, Rows, can_count
from clopt.torch._loss.kernels import Settings
from clopt.torch._loss.layer import Layer, Tuning, rounded_up

HOST = Tuning(2**27, 1, 1, least=2**27)
# cuBLAS takes six times as long for 50257 classes as for 50256.
CARD = Tuning(2**29, 128, 64, least=2**28)

# Multiplications that keep a card busy while the host waits for the count and enqueues the rest.
OPENING = 2**35


def count_if_worth_it(
    target: Tensor, weight: Tensor, ignore_index: int, started: Count | None
) -> Count | None:
    """The count of the rows, or None if the products are too small to repay a wait for a card."""
    is_worth_it = table.on_host(target.device) or len(target) * weight.numel() > OPENING
    if is_worth_it and can_count(target):
        return started or Count(target, ignore_index)
    return None


def evaluate(
    inputs: Sequence[Tensor],
    target: Tensor,
    constants: Sequence[Tensor],
    upstreams: Mapping[str, Tensor],
    wanted: Sequence[bool],
    settings: Settings,
    count: Count | None,
) -> list[Tensor]:
    """The results, and then each wanted gradient.

    `inputs` are rows, the layer's weight, and any bias. `constants` are a teacher's rows and
    weight, or else any class weights. `upstreams` have a factor for each row.
    """
    ignore_index, (x, weight, *bias) = settings.options().ignore_index, inputs
    table.device_at(x.device, kernels.INSTEAD)  # A refusal should come before the products.
    tuning, rows = HOST if table.on_host(x.device) else CARD, Rows(target, ignore_index, count)
    models = {"logits": (x, [weight, *bias], settings.dtype)}
    whole = {"batch": target} if settings.reduction != "none" else {}
    if settings.head == "distillation":
        models["teacher"] = constants[0], [constants[1]], constants[1].dtype
    elif constants:
        whole["weight"] = constants[0]

    row_bytes = tuning.pitch(len(weight)) * sum(dtype.itemsize for *_, dtype in models.values())
    wider_total = 4 * weight.numel() if wanted[1] and weight.element_size() == 2 else 0
    height = tuning.height(len(x), row_bytes, wider_total)
    room = min(height, rows.taken(tuning.rows) if rows.are_known() else len(x))
    layers = {name: Layer(own, dtype, tuning, room) for name, (_, own, dtype) in models.items()}
    student, done = layers["logits"], 0
    if not rows.are_known():  # Give the card work that it may need, and only then wait for it.
        done = min(rounded_up(OPENING // max(weight.numel(), 1) + 1, tuning.rows), room)
        student.forward(x[rows.index(slice(done))])
    chunks = tuning.chunks(rows.taken(tuning.rows), height)
    student.start_gradients(wanted[1:], len(chunks))

    results = {name: each.zero_() for name, each in settings.empty_results(x).items()}
    by_row = dict(results) if settings.reduction == "none" else {}
    if wanted[0]:
        make = x.new_empty if rows.are_all_taken else x.new_zeros
        by_row["dx"] = make(x.shape, dtype=settings.dtype)
    for chunk in chunks:
        index, first = rows.index(chunk), not chunk.start
        written = {name: each[index] for name, each in by_row.items()}
        features = x[index].to(settings.dtype)
        tensors = {"logits": student.forward(features, done if first else 0)}
        if teacher := layers.get("teacher"):
            tensors["teacher"] = teacher.forward(constants[0][index])
        tensors |= {name: each[index].contiguous() for name, each in upstreams.items()}
        tensors |= {name: written.get(name, each) for name, each in results.items()}
        tensors |= {"grad": tensors["logits"]} if any(wanted) else {}
        kernels.HEADS[settings.head](
            settings, len(weight), tensors | whole | {"targets": target[index]}
        )
        del tensors  # The layer frees the logits before it makes room for narrow gradients.
        student.backward(features, written.get("dx"), first)
        if not rows.are_all_taken:  # Then indexing made copies.
            for name, each in written.items():
                by_row[name][index] = each
    return [*results.values(), *([by_row["dx"]] if wanted[0] else []), *student.gradients()]
