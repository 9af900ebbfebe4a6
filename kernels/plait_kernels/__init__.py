"""The hot ops, each in plain torch, in C and in Triton."""
