"""Triton kernels, a file per operation. Only ``fastcl.ops`` calls them, with checked tensors.

Triton reads the annotation ``int`` as 32 bits, so a size that may be larger is a ``tl.int64``.
Each launch asks for fused multiply-adds, which Triton 3.10 is to turn off by default.
"""
