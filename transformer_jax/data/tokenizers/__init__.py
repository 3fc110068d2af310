"""Text to ids and back, and the training of a tokenizer."""
