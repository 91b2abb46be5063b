"""Sorting a model's weights into Muon's groups."""

from typing import Any

from torch import nn

from clopt.torch._fuse.model import language_model

_CONVOLUTIONS = nn.modules.conv._ConvNd
_TABLES = nn.Embedding, nn.EmbeddingBag
# What Hugging Face's models call an output layer that does not predict tokens.
_CLASSIFIERS = "classifier", "score", "qa_outputs"


def muon_groups(model: nn.Module, output_layer: nn.Module | None = None) -> list[dict[str, Any]]:
    """Returns parameter groups for `Muon`, with every weight that requires a gradient.

    Embeddings, the output layer and vectors take AdamW. Convolutions are flattened, and other
    weights of three axes are stacks of matrices. A Hugging Face model names its own output layer.
    For any other model, pass it as `output_layer`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the torch.nn.Module itself")
    modules = list(model.modules())
    if output_layer is not None and not any(output_layer is each for each in modules):
        raise ValueError("output_layer is not a module of this model; pass one such as model.head")
    ends = [output_layer, *_named_by_hugging_face(model)]
    ends += [each for each in modules if isinstance(each, _TABLES)]
    at_an_end = {p for each in ends if isinstance(each, nn.Module) for p in each.parameters()}
    filters = {p for each in modules if isinstance(each, _CONVOLUTIONS) for p in each.parameters()}

    matrices, stacks, others = [], [], []
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        if param in at_an_end or _is_no_matrix(name.rpartition(".")[2], param):
            others.append(param)
        elif param.ndim == 3 and param not in filters:
            stacks.append(param)
        else:
            matrices.append(param)
    groups: list[dict[str, Any]] = [
        {"params": matrices, "stacked": False},
        {"params": stacks, "stacked": True},
        {"params": others, "use_muon": False},
    ]
    return [group for group in groups if group["params"]]


def _named_by_hugging_face(model: nn.Module) -> list[object]:
    """Output layers, and embeddings together with any adapter on them."""
    found: list[object] = []
    if (inner := language_model(model)) is not None:
        found.append(inner.get_output_embeddings())
    for module in model.modules():
        if hasattr(type(module), "config_class"):
            found += [getattr(module, name, None) for name in _CLASSIFIERS]
        if isinstance(getattr(module, "base_layer", None), _TABLES):
            found.append(module)
    return found


def _is_no_matrix(name: str, param: nn.Parameter) -> bool:
    """A vector may have axes of length 1. Experts' biases and learned positions only look 2-D."""
    is_vector = sum(length > 1 for length in param.shape) < 2
    return is_vector or name.endswith("bias") or "embed" in name
