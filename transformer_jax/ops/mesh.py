"""The names of a mesh's axes, for the operations that lay out their own work on it."""

import jax

MESH_AXES = ("data", "fsdp", "experts", "tensor")
BATCH_AXES = MESH_AXES[:3]  # The rows of a batch are cut along all of these.


def on_mesh() -> bool:
    return tuple(jax.sharding.get_abstract_mesh().axis_names) == MESH_AXES
