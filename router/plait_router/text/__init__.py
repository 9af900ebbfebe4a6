"""Text in and text out: the tokenizer, chat templates and the output pipeline."""
