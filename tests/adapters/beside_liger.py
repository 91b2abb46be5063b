"""fuse_loss and Liger's patches on one model, in either order. `test_fuse_loss.py` runs this."""

from liger_kernel.ops import rms_norm
from liger_kernel.transformers import apply_liger_kernel_to_llama
from test_fuse_loss import CUDA, assert_trains_alike, tiny

from clopt.torch import fuse_loss

if not CUDA:  # Triton's interpreter lacks the function that Liger takes from CUDA's library.
    rms_norm.rsqrt = lambda x: 1 / rms_norm.tl.sqrt(x)

for first, ligers_loss in (True, False), (False, False), (False, True):
    model, own = tiny(), tiny()
    if first:
        fuse_loss(model)
    # Triton's interpreter cannot run Liger's SwiGLU.
    apply_liger_kernel_to_llama(model=model, swiglu=CUDA, fused_linear_cross_entropy=ligers_loss)
    assert "Liger" in repr(model.model.norm)
    assert_trains_alike(fuse_loss(model), own)
