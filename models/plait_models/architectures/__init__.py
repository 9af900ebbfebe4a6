"""One file a family of target models. `registry.py` lists them."""
