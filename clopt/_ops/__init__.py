"""The elementwise skeleton, storage formats, and the norm: what steps and losses are made of."""
