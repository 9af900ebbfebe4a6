"""Small random checkpoints written by transformers, and independent versions of what Plait computes on them."""
