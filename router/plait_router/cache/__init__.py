"""What the shards hold for running sequences, and what they keep for later ones."""
