"""The native path: kernels generated as LLVM IR, run from a tape by one pool of threads."""
