"""What running machine code needs. It imports neither LLVM nor anything that generates code."""
