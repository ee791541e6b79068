"""Kernels that slide a window over a channels-last tensor: convolution and pooling, at any rank."""
