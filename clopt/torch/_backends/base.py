"""What the torch optimizer and the losses need of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from clopt._devices.arrays import FrameworkArray
from clopt._devices.device import Buffer, Device
from clopt._optim.step import Stepper
from clopt._params.backend import Backend
from clopt.torch._gradients import Gradients


class TorchBackend(Backend, ABC):
    """One optimizer's way to reach the tensors on one torch device."""

    in_place = True  # Kernels work on the weights themselves, and not on copies.
    runs_ahead = False  # A step returns before it has run, so reading its results means waiting.

    def __init__(self, device: Device, where: torch.device) -> None:
        super().__init__(device)
        self.where = where
        self.arenas: dict[Buffer, torch.Tensor] = {}  # each buffer of state, and its bytes in torch

    @staticmethod
    @abstractmethod
    def shared_device(where: torch.device) -> Device:
        """The device for functions, such as the losses, that have no optimizer to keep one."""

    @staticmethod
    @abstractmethod
    def array(device: Device, tensor: torch.Tensor) -> Any:
        """The tensor's memory as the core takes it. The caller must keep the tensor alive."""

    @abstractmethod
    def weight_arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """By index, the arrays that the core is to step for these weights."""

    @abstractmethod
    def gradients(self, found: Gradients, stepper: Stepper) -> tuple[Any, object]:
        """The gradients as `Stepper.step` takes them, and what must stay alive until it returns."""

    def rate_array(self, lr: object) -> FrameworkArray | None:
        """The rate as an array, if it is a tensor that kernels can read without the host."""
        return None

    def start_bucket(self, grads: object) -> None:
        """Called before gradient release updates a bucket. `grads` must outlive that update."""

    def join_buckets(self) -> None:
        """Make the current stream wait for the updates of all buckets."""

    def settle_state(self) -> None:
        """Wait until the host can use the tensors of the state."""
        self.reclaim()

    def fetch_weights(self) -> None:
        """Called before the core changes all the weights outside a step."""
