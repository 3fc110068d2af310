"""The properties that a component must have, tried on a small model."""
