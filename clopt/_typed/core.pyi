# Written by `make stubs`. Edit the declarations, and not this.
# mypy: disable-error-code="overload-overlap"
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal
from clopt._devices.opencl import Queue
from clopt._scaler import LossScaler
from clopt._optim.signature import StateDType

from typing import TypeVar, overload
from numpy.typing import DTypeLike
from clopt._devices.arrays import DeviceArray
from clopt._launch.scalar import Scalar
from clopt._optim.builtin import adam, adaptive, muon, prodigy, schedule_free, sgd, sign
from clopt._tensors.tensor import AnyArray, Readable

_Key = TypeVar("_Key")

class ADOPT(adam.ADOPT):
    """Adam that divides by the earlier second moment (Taniguchi et al., 2024), as timm's Adopt."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        betas: Sequence[float] = (0.9, 0.9999),
        eps: float = 1e-06,
        weight_decay: float = 0,
        clip_exp: float | None = 0.25,
        decoupled_weight_decay: bool = False,
        caution: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class ASGD(sgd.ASGD):
    """Averaged SGD (Polyak and Juditsky, 1992), as torch.optim.ASGD."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1000000.0,
        weight_decay: float = 0,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class AdEMAMix(adam.AdEMAMix):
    """AdamW with a second, much slower momentum (Pagliardini, Ablin and Grangier, 2024)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        alpha: float = 5,
        t_alpha: float | None = None,
        t_beta3: float | None = None,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adadelta(adaptive.Adadelta):
    """Adadelta (Zeiler, 2012), as torch.optim.Adadelta."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 1.0,
        *,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float = 0,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adafactor(adaptive.Adafactor):
    """Adafactor (Shazeer and Stern, 2018), as torch.optim.Adafactor."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        beta2_decay: float = -0.8,
        eps: Sequence[float | None] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adagrad(adaptive.Adagrad):
    """Adagrad (Duchi, Hazan and Singer, 2011), as torch.optim.Adagrad."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adam(adam.Adam):
    """Adam (Kingma and Ba, 2015), as torch.optim.Adam."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        amsgrad: bool = False,
        decoupled_weight_decay: bool = False,
        caution: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class AdamW(adam.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as torch.optim.AdamW."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        caution: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adamax(adam.Adamax):
    """Adam with the infinity norm (Kingma and Ba, 2015), as torch.optim.Adamax."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.002,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class LAMB(adam.LAMB):
    """Layer-wise adaptive moments (You et al., 2020)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float = 0,
        trust_ratio: bool = True,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class LARS(sgd.LARS):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float],
        *,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        weight_decay: float = 0,
        trust_ratio: bool = True,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Lion(sign.Lion):
    """Lion (Chen et al., 2023)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.0001,
        *,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0,
        caution: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Muon(muon.Muon):
    """Momentum, orthogonalized by Newton and Schulz (Jordan et al., 2024), as torch.optim.Muon."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "tinygrad"] | None = None,
        use_muon: bool = True,
        adamw_betas: Sequence[float] = (0.9, 0.95),
        adamw_eps: float = 1e-08,
        stacked: bool | None = None,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class NAdam(adam.NAdam):
    """Adam with Nesterov momentum (Dozat, 2016), as torch.optim.NAdam."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.002,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Prodigy(prodigy.Prodigy):
    """Adam that estimates its own rate (Mishchenko and Defazio, 2024), as the package prodigyopt."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 1.0,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-06,
        d_coef: float = 1.0,
        growth_rate: float = ...,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...
    @property
    def d(self) -> float: ...

class RAdam(adam.RAdam):
    """Rectified Adam (Liu et al., 2020), as torch.optim.RAdam."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class RMSprop(adaptive.RMSprop):
    """RMSprop (Tieleman and Hinton, 2012; centered by Graves, 2013), as torch.optim.RMSprop."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        decoupled_weight_decay: bool = False,
        eps_in_sqrt: bool = False,
        initial_square_avg: float = 0,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Rprop(sign.Rprop):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as torch.optim.Rprop."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        etas: Sequence[float] = (0.5, 1.2),
        step_sizes: Sequence[float] = (1e-06, 50),
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class SGD(sgd.SGD):
    """Gradient descent with momentum (Sutskever et al., 2013), as torch.optim.SGD."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        decoupled_weight_decay: bool = False,
        lr_in_momentum: bool = False,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class ScheduleFreeAdamW(schedule_free.ScheduleFreeAdamW):
    """AdamW that averages its iterates in place of a schedule (Defazio et al., 2024)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.0025,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        warmup_steps: float = 0,
        weight_lr_power: float = 2,
        maximize: bool = False,
        lazy: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: StateDType = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...
    def eval(self) -> None: ...
    def train(self) -> None: ...

@overload
def bce_with_logits(
    pred: AnyArray,
    target: Readable,
    *,
    pos_weight: float | AnyArray | None = None,
    grad: AnyArray | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar:
    """-pos_weight target log(s) - (1 - target) log(1 - s), where s is the sigmoid of pred."""

@overload
def bce_with_logits(
    pred: AnyArray,
    target: Readable,
    *,
    pos_weight: float | AnyArray | None = None,
    grad: AnyArray | None = None,
    reduction: Literal["none"],
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> AnyArray:
    """-pos_weight target log(s) - (1 - target) log(1 - s), where s is the sigmoid of pred."""

@overload
def bce_with_logits(
    pred: AnyArray,
    target: Readable,
    *,
    pos_weight: float | AnyArray | None = None,
    grad: AnyArray | None = None,
    reduction: str,
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar | AnyArray:
    """-pos_weight target log(s) - (1 - target) log(1 - s), where s is the sigmoid of pred."""

@overload
def cross_entropy(
    logits: AnyArray,
    targets: int | Sequence[Any] | Readable,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weight: Sequence[float] | Readable | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    grad: AnyArray | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar:
    """The cross-entropy of softmax(logits), with classes on the last axis, and its gradient."""

@overload
def cross_entropy(
    logits: AnyArray,
    targets: int | Sequence[Any] | Readable,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weight: Sequence[float] | Readable | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    grad: AnyArray | None = None,
    reduction: Literal["none"],
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> AnyArray:
    """The cross-entropy of softmax(logits), with classes on the last axis, and its gradient."""

@overload
def cross_entropy(
    logits: AnyArray,
    targets: int | Sequence[Any] | Readable,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weight: Sequence[float] | Readable | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    grad: AnyArray | None = None,
    reduction: str,
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar | AnyArray:
    """The cross-entropy of softmax(logits), with classes on the last axis, and its gradient."""

@overload
def half_squared_error(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar:
    """Like `mse_loss`, for (pred - target)^2 / 2, whose gradient is the difference itself."""

@overload
def half_squared_error(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Literal["none"],
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> AnyArray:
    """Like `mse_loss`, for (pred - target)^2 / 2, whose gradient is the difference itself."""

@overload
def half_squared_error(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: str,
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar | AnyArray:
    """Like `mse_loss`, for (pred - target)^2 / 2, whose gradient is the difference itself."""

@overload
def huber_loss(
    pred: AnyArray,
    target: Readable,
    *,
    delta: float = 1.0,
    grad: AnyArray | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar:
    """d^2 / 2 while d = |pred - target| is within `delta`, and delta (d - delta / 2) beyond."""

@overload
def huber_loss(
    pred: AnyArray,
    target: Readable,
    *,
    delta: float = 1.0,
    grad: AnyArray | None = None,
    reduction: Literal["none"],
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> AnyArray:
    """d^2 / 2 while d = |pred - target| is within `delta`, and delta (d - delta / 2) beyond."""

@overload
def huber_loss(
    pred: AnyArray,
    target: Readable,
    *,
    delta: float = 1.0,
    grad: AnyArray | None = None,
    reduction: str,
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar | AnyArray:
    """d^2 / 2 while d = |pred - target| is within `delta`, and delta (d - delta / 2) beyond."""

@overload
def l1_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar:
    """Like `mse_loss`, for |pred - target|. Its gradient at 0 is 0."""

@overload
def l1_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Literal["none"],
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> AnyArray:
    """Like `mse_loss`, for |pred - target|. Its gradient at 0 is 0."""

@overload
def l1_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: str,
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar | AnyArray:
    """Like `mse_loss`, for |pred - target|. Its gradient at 0 is 0."""

@overload
def mse_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar:
    """Returns the loss (pred - target)^2, and fills `grad`, as `cross_entropy` does."""

@overload
def mse_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Literal["none"],
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> AnyArray:
    """Returns the loss (pred - target)^2, and fills `grad`, as `cross_entropy` does."""

@overload
def mse_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: str,
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Scalar | AnyArray:
    """Returns the loss (pred - target)^2, and fills `grad`, as `cross_entropy` does."""

@overload
def to_device(tensors: Readable, queue: Queue | None = None) -> DeviceArray:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure."""

@overload
def to_device(
    tensors: Mapping[_Key, Readable], queue: Queue | None = None
) -> dict[_Key, DeviceArray]:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure."""

@overload
def to_device(tensors: Mapping[_Key, Any], queue: Queue | None = None) -> dict[_Key, Any]:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure."""

@overload
def to_device(tensors: tuple[Readable, ...], queue: Queue | None = None) -> tuple[DeviceArray, ...]:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure."""

@overload
def to_device(tensors: Iterable[Readable], queue: Queue | None = None) -> list[DeviceArray]:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure."""

@overload
def to_device(
    tensors: Iterable[Readable | None], queue: Queue | None = None
) -> Sequence[DeviceArray | None]:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure."""

@overload
def zeros_like(tensors: Readable, dtype: DTypeLike | None = None) -> DeviceArray:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`."""

@overload
def zeros_like(
    tensors: Mapping[_Key, Readable], dtype: DTypeLike | None = None
) -> dict[_Key, DeviceArray]:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`."""

@overload
def zeros_like(tensors: Mapping[_Key, Any], dtype: DTypeLike | None = None) -> dict[_Key, Any]:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`."""

@overload
def zeros_like(
    tensors: tuple[Readable, ...], dtype: DTypeLike | None = None
) -> tuple[DeviceArray, ...]:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`."""

@overload
def zeros_like(tensors: Iterable[Readable], dtype: DTypeLike | None = None) -> list[DeviceArray]:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`."""

@overload
def zeros_like(
    tensors: Iterable[Readable | None], dtype: DTypeLike | None = None
) -> Sequence[DeviceArray | None]:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`."""

__all__ = [
    "ADOPT",
    "ASGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "LAMB",
    "LARS",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
    "ScheduleFreeAdamW",
    "bce_with_logits",
    "cross_entropy",
    "half_squared_error",
    "huber_loss",
    "l1_loss",
    "mse_loss",
    "to_device",
    "zeros_like",
]
