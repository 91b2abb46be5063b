"""The error for a model whose fused loss would not be its own."""

from typing import NoReturn


class CannotFuseError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"fuse_loss cannot match this model's loss: {self.reason}; train it without "
            "fuse_loss, or pass fuse_loss=False to configure_trainer"
        )


def refuse(reason: str) -> NoReturn:
    raise CannotFuseError(reason)
