"""The workloads, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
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
    shifted: bool = False  # Each weight and gradient starts one element into its buffer.
    through: str | None = None  # an adapter: "torch", "graph", "offload" or "tinygrad"
    compiled: bool = False  # torch.compile is its strongest peer
    saved: bool = False  # Once torch's state has been saved, each step looks for edits of it.


@dataclass(frozen=True)
class Loss:
    name: str
    rows: int
    classes: int
    dtype: str = "float32"
    compiled: bool = False
    through: str | None = None  # "torch" or "tinygrad", with its autograd
    pixels: tuple[int, ...] = ()  # axes after the classes, as an image has


@dataclass(frozen=True)
class Head:
    """An output layer with its loss, forward and backward."""

    name: str
    rows: int
    width: int
    classes: int
    dtype: str
    ignored: float = 0.0  # the share of the targets
    # Of the logits. A trained model's is about 3, and Cut Cross-Entropy is faster on flat ones.
    deviation: float = 3.0
    loss: str = "mean"  # or "tokens", with a factor for each row, or "distillation"


@dataclass(frozen=True)
class Table:
    """A step of SparseAdam on an embedding table, through torch."""

    name: str
    rows: int
    width: int
    lookups: int
    zipf: bool = False  # The k-th most common row is looked up 1/k as often as the first.
    through: str = "torch"
    compiled: bool = False


class Model(NamedTuple):
    family: str
    classes: int
    width: int
    layers: int
    batch: int
    length: int = 1024
    recomputes: bool = False  # a Llama's activations, in the backward pass
    expansion: float = 4  # of the width, inside a layer's MLP
    heads_per_key: int = 4
    ligers_layers: bool = False  # for every contender, in the place of Qwen2's own

    @property
    def matrices(self) -> Shapes:
        """Those of a Llama's layers."""
        d, inner = self.width, round(self.width * self.expansion)
        attention = (d, d), (d, d), *[(d // self.heads_per_key, d)] * 2
        return (*attention, (inner, d), (inner, d), (d, inner)) * self.layers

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
    ignored: float = 0.0  # the share of the targets

    @property
    def releases(self) -> bool:
        """Whether it uses gradient release. If so no contender clips, and otherwise all do."""
        return bool(self.options.get("gradient_release"))


Workload = Step | Loss | Table | Head | Iteration

GPT2 = Model("gpt2", 50304, 768, 12, 8)
LLAMA = Model("llama", 128256, 2048, 16, 2)  # 1.24B parameters
LEAN_LLAMA = LLAMA._replace(batch=1, recomputes=True)
LONG_LLAMA = LEAN_LLAMA._replace(batch=4, length=2048)
QWEN = Model("qwen2", 151936, 896, 24, 16, expansion=4864 / 896, heads_per_key=7)  # 0.5B

# The width and the classes of SmolLM2-135M, Qwen2.5-0.5B, Gemma 2 2B and Llama 3 8B.
OUTPUT_LAYERS = (576, 49152), (896, 151936), (2304, 256000), (4096, 128256)

CENTERED = {"centered": True, "momentum": 0.9}
SEVEN_BYTES = {"master_bits": 24, "state_dtype": "int8"}
SIX_BYTES = {"master_bits": 16, "stochastic_rounding": True, "state_dtype": "int8"}
FIVE_BYTES = SIX_BYTES | {"state_dtype": "int4"}
THREE_BYTES = FIVE_BYTES | {"gradient_release": True}
TWO_BYTES = SEVEN_BYTES | {"gradient_release": True, "offload": True}  # on the card
ALL_BFLOAT16 = {"master_bits": 16, "state_dtype": "bfloat16"}

# Bytes of each float32 element that a rule's earlier passes read.
EARLIER_PASSES = {"LAMB": 16, "LARS": 8, "Adafactor": 16, "Prodigy": 16}


def suites(cpu: bool, shrink: int) -> dict[str, list[Workload]]:
    model = gpt2(by := shrink * (4 if cpu else 1))
    small = ((4096,),) * max(1000 // shrink, 1)
    rows = max((512 if cpu else 8192) // shrink, 1)

    def narrow(name: str, options: Mapping[str, Any], dtype: str = "bfloat16") -> Step:
        return Step(name, model, options=options, dtype=dtype)

    def head(width: int, classes: int, remark: str = "", **options: Any) -> Head:
        name, dtype = f"{width} x {classes}{remark}", "float32" if cpu else "bfloat16"
        return Head(name, rows, width, max(classes // shrink, 2), dtype, **options)

    def table(name: str, count: int, zipf: bool = False) -> Table:
        count = max(count // shrink // (10 if cpu else 1), 1)
        return Table(name, count, 64, max(2**18 // shrink, 1), zipf)

    def fine_tuning(name: str, size: Model) -> Iteration:
        size = size._replace(batch=1) if cpu else size
        return Iteration(name, size.shrunk(by), ALL_BFLOAT16, "bfloat16", ignored=0.7)

    main_layer = OUTPUT_LAYERS[0 if cpu else 1]
    image = (max(512 // by, 1),) * 2
    clips, int8 = {"max_grad_norm": 1.0}, {"state_dtype": "int8"}
    offloaded = partial(Step, shapes=model, through="offload")
    needs = {"SGD": {"momentum": 0.9}, "LARS": {"lr": 0.1}}
    matrices = tuple(shape for shape in model[2:] if len(shape) == 2)
    llamas = LLAMA.shrunk(by * (2 if cpu else 1)).matrices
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
            Step("Muon, Llama", llamas, "Muon"),
            Step("clopt.torch Muon, Llama", llamas, "Muon", through="torch"),
        ],
        "sparse": [
            table("uniform lookups", 10**7),
            table("Zipf's lookups", 10**7, zipf=True),
            table("uniform lookups, a tenth of the rows", 10**6),
        ],
        "scale": [
            Step("AdamW, ten times the model", model * 10),
            Step("AdamW, 20 times the small tensors", small * 20),
            Step("clopt.torch, ten times the model", model * 10, through="torch"),
            Step("clopt.torch, 20 times the small ones", small * 20, through="torch"),
        ],
        "adapters": [
            Step("clopt.torch AdamW", model, through="torch"),
            Step("clopt.torch AdamW, after a save", model, through="torch", saved=True),
            Step("clopt.torch AdamW, in a graph", model, through="graph"),
            Step("clopt.torch AdamW with clipping", model, options=clips, through="torch"),
            Step("clopt.torch AdamW, small tensors", small, through="torch"),
            Step("clopt.torch AdamW, small, after a save", small, through="torch", saved=True),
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
            Step("clopt.tinygrad AdamW", model, through="tinygrad"),
        ],
        "offload": [
            offloaded("offloaded AdamW"),
            offloaded("offloaded AdamW in 7 bytes", options=SEVEN_BYTES, dtype="bfloat16"),
            offloaded("offloaded AdamW, int4", options={"state_dtype": "int4"}),
            Iteration("offloaded Llama", LONG_LLAMA.shrunk(by), TWO_BYTES, "bfloat16"),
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
            replace(narrow("all bfloat16, not aligned", ALL_BFLOAT16), shifted=True),
            replace(narrow("7 bytes, not aligned", SEVEN_BYTES), shifted=True),
        ],
        "training": [
            Iteration("GPT-2", GPT2.shrunk(by)),
            Iteration("GPT-2, 50257 classes", GPT2._replace(classes=50257).shrunk(by)),
            Iteration("GPT-2, compiled", GPT2.shrunk(by), compiled=True),
            Iteration("Llama", LLAMA.shrunk(by)),
            Iteration("Llama in 7 bytes", LLAMA.shrunk(by), SEVEN_BYTES, "bfloat16"),
            Iteration("Llama in 3 bytes", LEAN_LLAMA.shrunk(by), THREE_BYTES, "bfloat16"),
            fine_tuning("Qwen", QWEN),
            fine_tuning("Qwen with Liger's layers", QWEN._replace(ligers_layers=True)),
        ],
        "losses": [
            head(768, 50304),
            head(768, 50257),
            *(
                each
                for layer in OUTPUT_LAYERS[: 1 if cpu else None]
                for each in (head(*layer), head(*layer, ", 70% ignored", ignored=0.7))
            ),
            head(*main_layer, ", flat", deviation=0.6),
            head(*main_layer, ", flat, 70% ignored", deviation=0.6, ignored=0.7),
            head(*main_layer, ", each token", loss="tokens"),
            head(*main_layer, ", distillation", loss="distillation"),
            Loss("clopt.torch cross-entropy", rows, 50257, compiled=True, through="torch"),
            Loss("clopt.torch cross-entropy, small", 256, 1000, through="torch"),
            Loss("clopt.torch cross-entropy, images", 8, 21, through="torch", pixels=image),
            Loss("clopt.tinygrad cross-entropy", rows, 50257, through="tinygrad"),
        ],
    }
