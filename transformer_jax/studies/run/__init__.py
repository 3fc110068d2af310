"""Trains and scores the runs, here or on a cluster, and keeps their results."""
