"""Setting up a Hugging Face Trainer to use clopt's optimizer and loss."""
