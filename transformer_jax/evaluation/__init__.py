"""BLEU, chrF, perplexity and significance."""
