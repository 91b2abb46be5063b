"""Where torch's tensors are stepped: which device runs, and where its memory comes from."""
