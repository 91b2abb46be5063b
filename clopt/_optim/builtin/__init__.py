"""The built-in optimizers. Each is a declaration here and a template in kernels/rules.

In the docstrings' equations p is the weight, g its gradient and t its step count, from 1.
"""
