"""Run folders, checkpoints, exports and Hugging Face folders."""
