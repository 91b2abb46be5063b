"""Writes clopt/_typed from the declarations, for `make stubs`. test_types.py holds it to them."""

import ast
import inspect
import math
from pathlib import Path

from tinygrad.nn import optim

import clopt
import clopt.tinygrad
import clopt.torch
from clopt._adapters import built_in
from clopt._params.groups import COMMON, GLOBAL
from clopt._rules.declare import Choice, Count, HyperOrNone, Stacking, Triples
from clopt._tinygrad.spellings import _own_defaults
from clopt.torch._keywords import SWITCHES, positional_names

FOLDER = Path(clopt.__file__).parent / "_typed"

# Of the keywords that no `Hyper` declares.
TYPES = {
    "maximize": "bool",
    "lazy": "bool",
    "master_bits": "int",
    "stochastic_rounding": "bool",
    "state_dtype": "StateDType",
    "ema_decay": "float | None",
    "max_grad_norm": "float | None",
    "scaler": "LossScaler | None",
    "skip_nonfinite": "bool | None",
    "seed": "int",
    "missing_grad": "Literal['skip', 'error']",
    "queue": "Queue | None",
    "offload": "bool",
    "gradient_release": "bool",
    "process_group": "Any",
    "foreach": "bool | None",
    "fused": "bool | None",
    "capturable": "bool",
    "differentiable": "bool",
    "device": "str | None",
    "ns_coefficients": "None",
}

TOP = """# Written by `make stubs`. Edit the declarations, and not this.
# mypy: disable-error-code="overload-overlap"
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal
from clopt._devices.opencl import Queue
from clopt._scaler import LossScaler
from clopt._optim.signature import StateDType
"""

MODULES = sorted({getattr(clopt, name).__module__.rpartition(".")[2] for name in built_in()})
CORE = f"""
from typing import TypeVar, overload
from numpy.typing import DTypeLike
from clopt._devices.arrays import DeviceArray
from clopt._launch.scalar import Scalar
from clopt._optim.builtin import {", ".join(MODULES)}
from clopt._tensors.tensor import AnyArray, Readable
_Key = TypeVar("_Key")
"""

# What `to_device` and `zeros_like` return for what they take.
STRUCTURES = {
    "Readable": "DeviceArray",
    "Mapping[_Key, Readable]": "dict[_Key, DeviceArray]",
    "Mapping[_Key, Any]": "dict[_Key, Any]",
    "tuple[Readable, ...]": "tuple[DeviceArray, ...]",
    "Iterable[Readable]": "list[DeviceArray]",
    "Iterable[Readable | None]": "Sequence[DeviceArray | None]",
}


def type_of(default, number="float"):
    if isinstance(default, bool):
        return "bool"
    if isinstance(default, tuple):
        return f"Sequence[{number}{' | None' * (None in default)}]"
    return number + " | None" * (default is None)


def keywords(kind, number="float"):
    """Each one's type and default."""
    found = {n: (type_of(h.default, number), h.default) for n, h in kind.hyperparameters.items()}
    for name, hyper in kind.hyperparameters.items():
        if isinstance(hyper, HyperOrNone):
            found[name] = type_of(None, number), hyper.default
        elif isinstance(hyper, Stacking):
            found[name] = "bool | None", hyper.default
        elif isinstance(hyper, Triples):
            found[name] = f"Sequence[{number}] | Sequence[Sequence[{number}]]", hyper.default
        elif isinstance(hyper, Count):
            found[name] = "int", hyper.default
        elif isinstance(hyper, Choice):
            found[name] = f"Literal{list(filter(None, hyper.among))} | None", hyper.default
    found["lr"] = f"{number} | Callable[[int], float]", found["lr"][1]
    return found | {name: (TYPES[name], value) for name, value in (COMMON | GLOBAL).items()}


def optimizer(kind, base, options, positional=()):
    def parameter(name):
        annotation, default = options[name]
        return f"{name}: {annotation}" + f" = {'...' if default == math.inf else repr(default)}" * (
            default is not inspect.Parameter.empty
        )

    first = ["lr", *positional]
    rest = [name for name in options if name not in first]
    parameters = ", ".join([*map(parameter, first), "*", *map(parameter, rest)])
    added = sorted(n for n in set(dir(kind)) - set(dir(clopt.Optimizer)) if n.islower())
    methods = [n for n in added if inspect.isfunction(getattr(kind, n)) and n[0] != "_"]
    numbers = [n for n in added if isinstance(getattr(kind, n), property)]
    return (
        f"class {kind.__name__}({base}):\n"
        f'    """{inspect.getdoc(kind).splitlines()[0]}"""\n'
        "    def __init__(self, params: Iterable[Any] | Mapping[str, Any], "
        f"{parameters}) -> None: ...\n"
        + "".join(f"    def {name}(self) -> None: ...\n" for name in methods)
        + "".join(f"    @property\n    def {name}(self) -> float: ...\n" for name in numbers)
    )


def parameters_of(function):
    return ast.unparse(ast.parse(inspect.getsource(function)).body[0].args)


def overloads(name, signatures):
    summary = (
        inspect.getdoc(getattr(clopt, name)).splitlines()[0] if getattr(clopt, name).__doc__ else ""
    )
    body = f'\n    """{summary}"""' if summary else " ..."
    return "".join(f"@overload\ndef {name}({p}) -> {result}:{body}\n" for p, result in signatures)


def core(kinds):
    text, names = TOP + CORE, [kind.__name__ for kind in kinds]
    for kind in kinds:
        text += optimizer(kind, f"{kind.__module__.split('.')[-1]}.{kind.__name__}", keywords(kind))
    for name in clopt.__all__:
        function = getattr(clopt, name)
        module = getattr(function, "__module__", "")
        if module == "clopt._arrays":
            given = parameters_of(function)
            cases = [(given.replace("Arrays", taken), made) for taken, made in STRUCTURES.items()]
        elif module.startswith("clopt._losses"):
            given, old = parameters_of(function), "Reduction='mean'"
            cases = [
                (given.replace(old, "Literal['mean', 'sum']='mean'"), "Scalar"),
                (given.replace(old, "Literal['none']"), "AnyArray"),
                (given.replace(old, "str"), "Scalar | AnyArray"),
            ]
        else:
            continue
        text, names = text + overloads(name, cases), [*names, name]
    return f"{text}__all__ = {sorted(names)}\n"


def functions_of(module):
    """Those that are typed where they are written: lines that import them, and their names."""
    names = sorted(name for name in module.__all__ if name.islower() and name != "adapt")
    return "".join(f"from {getattr(module, n).__module__} import {n}\n" for n in names), names


def for_torch(kinds):
    imports, functions = functions_of(clopt.torch)
    text = TOP + "from torch import Tensor, dtype\n" + imports
    text += "from clopt.torch._optimizer import TorchOptimizer\n"
    own = SWITCHES | {"offload": False, "process_group": None, "gradient_release": False}
    for kind in [*kinds, clopt.torch.SparseAdam._kind]:
        options = keywords(kind, "float | Tensor") | {n: (TYPES[n], v) for n, v in own.items()}
        options["state_dtype"] = "StateDType | dtype", None
        text += optimizer(kind, "TorchOptimizer", options, positional_names(kind))
    return f"{text}__all__ = {[*sorted(built_in()), 'SparseAdam', *functions]}\n"


def for_tinygrad(kinds):
    imports, functions = functions_of(clopt.tinygrad)
    text = TOP + imports + "from clopt._tinygrad.optimizer import TinygradOptimizer\n"
    for kind in kinds:
        theirs = getattr(optim, kind.__name__, None)
        own = list(inspect.signature(theirs).parameters.values())[2:] if theirs else []
        defaults = {each.name: each.default for each in own} | {"device": None, "fused": None}
        spellings = {n: (TYPES.get(n) or type_of(v), v) for n, v in defaults.items()}
        options = spellings | keywords(kind)
        options |= {name: (options[name][0], value) for name, value in _own_defaults(kind).items()}
        text += optimizer(kind, "TinygradOptimizer", options, [each.name for each in own])
    return f"{text}__all__ = {[*sorted(built_in()), *functions]}\n"


def stubs():
    kinds = [getattr(clopt, name) for name in sorted(built_in())]
    writers = {"core": core, "torch": for_torch, "tinygrad": for_tinygrad}
    return {FOLDER / f"{name}.pyi": write(kinds) for name, write in writers.items()}


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
