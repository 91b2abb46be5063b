"""What `clopt bench` measures, and against what."""
