"""Cross-entropy under autograd."""
