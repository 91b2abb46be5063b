"""The interface to a device, its two forms, and the choice of one. Only here is pyopencl."""
