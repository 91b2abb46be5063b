"""From tensors to enqueued kernels: where memory is, how it is walked, what is replayed."""
