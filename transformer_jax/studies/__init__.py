"""Ablation studies: their variants, their runner and their reports."""
