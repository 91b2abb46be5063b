"""Training in which each rank steps only a part of the model."""
