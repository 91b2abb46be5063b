"""From a template to OpenCL C, and compiled programs on disk."""
