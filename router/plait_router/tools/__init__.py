"""Tool calls and reasoning, in the forms in which models write them."""
