"""Text files -> tokenizer -> memory-mapped tokens -> packed batches. NumPy only: no device code."""
