"""The workloads, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clopt._adapters import built_in

Shapes = tuple[tuple[int, ...], ...]


def gpt2(shrink: int) -> Shapes:
    """GPT-2 small's 148 tensors, each with its first axis `shrink` times shorter."""
    d = 768
    norm = [(d,), (d,)]
    attention = [(d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp = [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    shapes = [(50257, d), (1024, d), *(norm + attention + norm + mlp) * 12, *norm]
    return tuple((max(first // shrink, 1), *rest) for first, *rest in shapes)


@dataclass(frozen=True)
class Step:
    name: str
    shapes: Shapes
    optimizer: str = "AdamW"
    options: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    packed: bool = False  # by to_device; otherwise each tensor has its own buffer
    through: str | None = None  # an adapter: "torch", "graph", "offload" or "tinygrad"
    compiled: bool = False  # torch.compile is its strongest peer


@dataclass(frozen=True)
class Loss:
    name: str
    rows: int
    classes: int
    dtype: str = "float32"
    compiled: bool = False
    through: str | None = None  # "torch" or "tinygrad", with its autograd


@dataclass(frozen=True)
class Head:
    """An output layer with its loss, forward and backward."""

    name: str
    rows: int
    width: int
    classes: int
    dtype: str


class Model(NamedTuple):
    family: str
    classes: int
    width: int
    layers: int
    batch: int
    length: int = 1024
    recomputes: bool = False  # a Llama's activations, in the backward pass

    def shrunk(self, by: int) -> "Model":
        return self._replace(
            classes=max(self.classes // by, 2),
            width=max(self.width // by // 64, 1) * 64,
            layers=max(self.layers // by, 1),
            length=max(self.length // by, 2),
        )


@dataclass(frozen=True)
class Iteration:
    """Forward, backward and a step of AdamW. float32 weights are under autocast."""

    name: str
    model: Model
    options: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    compiled: bool = False  # for every contender, and only with --compile

    @property
    def releases(self) -> bool:
        """Whether it uses gradient release. If so no contender clips, and otherwise all do."""
        return bool(self.options.get("gradient_release"))


Workload = Step | Loss | Head | Iteration

GPT2 = Model("gpt2", 50304, 768, 12, 8)
LLAMA = Model("llama", 128256, 2048, 16, 2)  # 1.24B parameters
LEAN_LLAMA = LLAMA._replace(batch=1, recomputes=True)

CENTERED = {"centered": True, "momentum": 0.9}
SEVEN_BYTES = {"master_bits": 24, "state_dtype": "int8"}
SIX_BYTES = {"master_bits": 16, "stochastic_rounding": True, "state_dtype": "int8"}
FIVE_BYTES = SIX_BYTES | {"state_dtype": "int4"}
THREE_BYTES = FIVE_BYTES | {"gradient_release": True}
ALL_BFLOAT16 = {"master_bits": 16, "state_dtype": "bfloat16"}

# Bytes of each float32 element that a rule's earlier passes read.
EARLIER_PASSES = {"LAMB": 16, "LARS": 8, "Adafactor": 16, "Prodigy": 16}


def suites(cpu: bool, shrink: int) -> dict[str, list[Workload]]:
    model = gpt2(by := shrink * (4 if cpu else 1))
    small = ((4096,),) * max(1000 // shrink, 1)
    rows = max((512 if cpu else 8192) // shrink, 1)

    def narrow(name: str, options: Mapping[str, Any], dtype: str = "bfloat16") -> Step:
        return Step(name, model, options=options, dtype=dtype)

    def head(classes: int) -> Head:
        dtype = "float32" if cpu else "bfloat16"
        return Head(f"linear cross-entropy, {classes} classes", rows, 768, classes // shrink, dtype)

    clips, int8 = {"max_grad_norm": 1.0}, {"state_dtype": "int8"}
    needs = {"SGD": {"momentum": 0.9}, "LARS": {"lr": 0.1}}
    matrices = tuple(shape for shape in model[2:] if len(shape) == 2)
    return {
        "main": [
            Step("AdamW", model),
            Step("AdamW with clipping", model, options=clips),
            Step("SGD with momentum", model, "SGD", {"momentum": 0.9}),
            Step(
                "RMSprop, centered, momentum",
                model,
                "RMSprop",
                CENTERED,
                compiled=True,
            ),
            narrow("AdamW, all bfloat16", ALL_BFLOAT16),
            narrow("AdamW in 7 bytes", SEVEN_BYTES),
            Step("AdamW, small tensors", small),
            Step("AdamW, small tensors, packed", small, packed=True),
            Loss("cross-entropy, 50304 classes", rows, 50304),
            Loss("cross-entropy, 50257 classes", rows, 50257, compiled=True),
            Loss("cross-entropy, bfloat16", rows, 50304, "bfloat16"),
        ],
        "optimizers": [
            *(
                Step(name, model, name, needs.get(name, {}))
                for name in sorted(built_in())
                if name != "Muon"
            ),
            Step("AdamW with caution", model, options={"caution": True}),
        ],
        "muon": [
            Step("Muon", matrices, "Muon"),
            Step("clopt.torch Muon", matrices, "Muon", through="torch"),
            Step("clopt.tinygrad Muon", matrices, "Muon", through="tinygrad"),
        ],
        "scale": [
            Step("AdamW, ten times the model", model * 10),
            Step("AdamW, 20 times the small tensors", small * 20),
            Step("clopt.torch, ten times the model", model * 10, through="torch"),
            Step("clopt.torch, 20 times the small ones", small * 20, through="torch"),
        ],
        "adapters": [
            Step("clopt.torch AdamW", model, through="torch"),
            Step("clopt.torch AdamW with clipping", model, options=clips, through="torch"),
            Step("clopt.torch AdamW, small tensors", small, through="torch"),
            Step("clopt.torch AdamW, small, in a graph", small, through="graph"),
            Step("clopt.torch AdamW, int8 state", model, options=int8, through="torch"),
            Step("clopt.torch RMSprop", model, "RMSprop", CENTERED, through="torch"),
            Step(
                "clopt.torch AdamW in 7 bytes",
                model,
                "AdamW",
                SEVEN_BYTES,
                "bfloat16",
                through="torch",
            ),
            Step("clopt.torch AdamW, offloaded", model, through="offload"),
            Step("clopt.tinygrad AdamW", model, through="tinygrad"),
        ],
        "formats": [
            narrow("float32, bfloat16 state", {"state_dtype": "bfloat16"}, "float32"),
            narrow("float32, int8 state", int8, "float32"),
            narrow("float32, int4 state", {"state_dtype": "int4"}, "float32"),
            narrow("bfloat16, 32 bits", {}),
            narrow("float16, 32 bits", {}, "float16"),
            narrow("bfloat16, 32 bits, bfloat16 state", {"state_dtype": "bfloat16"}),
            narrow("bfloat16, 24 bits, float16 state", SEVEN_BYTES | {"state_dtype": "float16"}),
            narrow("bfloat16, random rounding, int8 state", SIX_BYTES),
            narrow("bfloat16, random rounding, int4 state", FIVE_BYTES),
        ],
        "training": [
            Iteration("GPT-2", GPT2.shrunk(by)),
            Iteration("GPT-2, 50257 classes", GPT2._replace(classes=50257).shrunk(by)),
            Iteration("GPT-2, compiled", GPT2.shrunk(by), compiled=True),
            Iteration("Llama", LLAMA.shrunk(by)),
            Iteration("Llama in 7 bytes", LLAMA.shrunk(by), SEVEN_BYTES, "bfloat16"),
            Iteration("Llama in 3 bytes", LEAN_LLAMA.shrunk(by), THREE_BYTES, "bfloat16"),
            head(50304),
            head(50257),
            Loss("clopt.torch cross-entropy", rows, 50257, compiled=True, through="torch"),
            Loss("clopt.tinygrad cross-entropy", rows, 50257, through="tinygrad"),
        ],
    }
