"""Devices, hosts, and the two ways to spread a step over them."""
