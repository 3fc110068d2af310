"""From a name to a model or a tokenizer, whether it is a run, an export or one of Hugging Face's."""
