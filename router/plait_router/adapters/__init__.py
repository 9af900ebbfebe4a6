"""The LoRA adapters that are loaded, and how they come and go while the server runs."""
