# Written by `make stubs`. Edit the declarations, and not this.
# mypy: disable-error-code="overload-overlap"
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal
from clopt._devices.opencl import Queue
from clopt._scaler import LossScaler
from clopt._tinygrad.loss import cross_entropy
from clopt._tinygrad.optimizer import TinygradOptimizer

class ASGD(TinygradOptimizer):
    """Averaged SGD (Polyak and Juditsky, 1992), as torch.optim.ASGD."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        device: str | None = None,
        fused: bool | None = None,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1000000.0,
        weight_decay: float = 0,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class AdEMAMix(TinygradOptimizer):
    """AdamW with a second, much slower momentum (Pagliardini, Ablin and Grangier, 2024)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        device: str | None = None,
        fused: bool | None = None,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        alpha: float = 5,
        t_alpha: float | None = None,
        t_beta3: float | None = None,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adadelta(TinygradOptimizer):
    """Adadelta (Zeiler, 2012), as torch.optim.Adadelta."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 1.0,
        *,
        device: str | None = None,
        fused: bool | None = None,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float = 0,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adafactor(TinygradOptimizer):
    """Adafactor (Shazeer and Stern, 2018), as torch.optim.Adafactor."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        device: str | None = None,
        fused: bool | None = None,
        beta2_decay: float = -0.8,
        eps: Sequence[float | None] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adagrad(TinygradOptimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011), as torch.optim.Adagrad for dense gradients."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        device: str | None = None,
        fused: bool | None = None,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adam(TinygradOptimizer):
    """Adam (Kingma and Ba, 2015), as torch.optim.Adam."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-08,
        device: str | None = None,
        fused: bool | None = None,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        weight_decay: float = 0,
        amsgrad: bool = False,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class AdamW(TinygradOptimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as torch.optim.AdamW."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        device: str | None = None,
        fused: bool | None = None,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        amsgrad: bool = False,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Adamax(TinygradOptimizer):
    """Adam with the infinity norm (Kingma and Ba, 2015), as torch.optim.Adamax."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.002,
        *,
        device: str | None = None,
        fused: bool | None = None,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class LAMB(TinygradOptimizer):
    """Layer-wise adaptive moments (You et al., 2020)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-06,
        weight_decay: float = 0,
        adam: bool = False,
        device: str | None = None,
        fused: bool | None = None,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        trust_ratio: bool = True,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class LARS(TinygradOptimizer):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float],
        momentum: float = 0.9,
        weight_decay: float = 0,
        ns_steps: float = 0,
        ns_coefficients: None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
        device: str | None = None,
        fused: bool | None = None,
        *,
        trust_coefficient: float = 0.001,
        trust_ratio: bool = True,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Lion(TinygradOptimizer):
    """Lion (Chen et al., 2023)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.0001,
        *,
        device: str | None = None,
        fused: bool | None = None,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class NAdam(TinygradOptimizer):
    """Adam with Nesterov momentum (Dozat, 2016), as torch.optim.NAdam."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.002,
        *,
        device: str | None = None,
        fused: bool | None = None,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class RAdam(TinygradOptimizer):
    """Rectified Adam (Liu et al., 2020), as torch.optim.RAdam."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        *,
        device: str | None = None,
        fused: bool | None = None,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class RMSprop(TinygradOptimizer):
    """RMSprop (Tieleman and Hinton, 2012; centered by Graves, 2013), as torch.optim.RMSprop."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        device: str | None = None,
        fused: bool | None = None,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        decoupled_weight_decay: bool = False,
        eps_in_sqrt: bool = False,
        initial_square_avg: float = 0,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class Rprop(TinygradOptimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as torch.optim.Rprop."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.01,
        *,
        device: str | None = None,
        fused: bool | None = None,
        etas: Sequence[float] = (0.5, 1.2),
        step_sizes: Sequence[float] = (1e-06, 50),
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class SGD(TinygradOptimizer):
    """Gradient descent with momentum (Sutskever et al., 2013), as torch.optim.SGD."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.001,
        momentum: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        classic: bool = False,
        device: str | None = None,
        fused: bool | None = None,
        *,
        dampening: float = 0,
        decoupled_weight_decay: bool = False,
        lr_in_momentum: bool = False,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
        ema_decay: float | None = None,
        max_grad_norm: float | None = None,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        missing_grad: Literal["skip", "error"] = "skip",
        queue: Queue | None = None,
    ) -> None: ...

class ScheduleFreeAdamW(TinygradOptimizer):
    """AdamW that averages its iterates in place of a schedule (Defazio et al., 2024)."""
    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Any],
        lr: float | Callable[[int], float] = 0.0025,
        *,
        device: str | None = None,
        fused: bool | None = None,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        warmup_steps: float = 0,
        weight_lr_power: float = 2,
        maximize: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        state_dtype: Any = None,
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

__all__ = [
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
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
    "ScheduleFreeAdamW",
    "cross_entropy",
]
