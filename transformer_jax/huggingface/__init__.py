"""GPT-2, T5, Marian and Llama in Hugging Face's formats. Each family is a config and a map of weight names."""
