"""Giving a Hugging Face model the fused loss, without changing its code."""
