"""The ops in C, for CPUs."""
