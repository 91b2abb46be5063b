"""The `Device` interface, as an OpenCL queue and as a stream. Only this package uses pyopencl."""
