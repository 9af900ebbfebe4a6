"""A shard: it runs the router's steps on one device."""
