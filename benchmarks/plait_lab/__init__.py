"""Measurements that need the inside of the server. They run from a clone, and are not in the wheel."""
