"""Lets `plait serve` read a command line that was written for `vllm serve`."""
