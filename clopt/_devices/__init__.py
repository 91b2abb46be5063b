"""The interface to a device, its OpenCL form, and the choice of one. Only here is pyopencl."""
