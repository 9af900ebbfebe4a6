"""The ops in plain torch. They define what the fast versions must compute."""
