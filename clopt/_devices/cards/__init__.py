"""Launching on a framework's own stream, through the vendor's driver and without OpenCL's."""
