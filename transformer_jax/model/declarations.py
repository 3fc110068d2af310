"""What a parameter is: its role and its logical axes, stated where it is made. Optimizers and meshes go by these."""

import contextvars
import dataclasses
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
from flax import struct
from flax.core import meta

from transformer_jax.config.fields import require
from transformer_jax.errors import suggest

Role = Literal["embedding", "matrix", "scale", "bias"]
Axes = tuple[str | None, ...]

ROLES: tuple[Role, ...] = typing.get_args(Role)
AXES = ("embed", "heads", "mlp", "vocab", "experts")

# True while a model is traced to learn what it is made of. At other times `init` returns plain arrays and no more.
DECLARING = contextvars.ContextVar("declaring", default=False)


@dataclasses.dataclass(frozen=True)
class Declaration:
    """A stored parameter. In a stack's layers, its first axis is `layers`. `active` is the share that a token uses."""

    role: Role
    axes: Axes
    shape: tuple[int, ...]
    active: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def as_matrices(self) -> tuple[int, int, int]:
        """Its shape as (matrices, inputs, outputs). The inputs are the last axis but one, or an earlier `embed`."""
        inputs = min([len(self.shape) - 2, *(index for index, axis in enumerate(self.axes) if axis == "embed")])
        return math.prod(self.shape[:inputs]), self.shape[inputs], math.prod(self.shape[inputs + 1 :])


@struct.dataclass
class _Declared(meta.AxisMetadata):
    """Flax hands a module the value, and keeps this box in what `init` returns."""

    value: Any
    role: Role = struct.field(pytree_node=False)
    axes: Axes | None = struct.field(pytree_node=False)
    active: float = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "_Declared":
        return dataclasses.replace(self, value=val)

    def add_axis(self, index: int, params: Any) -> "_Declared":
        return self  # `axes` describes one layer.

    def remove_axis(self, index: int, params: Any) -> "_Declared":
        return self


def declare(
    initializer: Callable[..., Any], role: Role, axes: Sequence[str | None] | None = None, active: float = 1.0
) -> Callable[..., Any]:
    """An initializer for `self.param` or `nn.Dense` that also says what its parameter is.

    Args:
      role: a `matrix` gets weight decay and Muon, an `embedding` gets weight decay, and a `scale` or `bias` neither.
      axes: a name or None for each axis. FSDP cuts `embed`. Tensor parallelism cuts `heads`, `mlp` and `vocab`.
        Expert parallelism cuts `experts`.
      active: the share of it that one token uses, for the count of active parameters.
    """
    require(role in ROLES, f"A parameter cannot have the role {role!r}.", suggest(str(role), ROLES))
    for axis in axes or ():
        require(axis is None or axis in AXES, f"There is no logical axis {axis!r}.", suggest(str(axis), AXES))

    def initialize(*given: Any, **named: Any) -> Any:
        value = initializer(*given, **named)
        return _Declared(value, role, None if axes is None else tuple(axes), active) if DECLARING.get() else value

    return initialize


def parameter(module: nn.Module, name: str, initializer: Callable[..., Any], shape: tuple[int, ...]) -> Any:
    """`module.param`, sooner. That traces the initializer at every use, for the shape: a third of a model's tracing."""
    value: Any = module.get_variable("params", name)
    return value if getattr(value, "shape", None) == shape else module.param(name, initializer, shape)


def is_box(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata)


def _likely_role(name: str, shape: tuple[int, ...]) -> Role:
    if name in ("scale", "bias", "embedding"):  # As Flax's own modules call them.
        return typing.cast(Role, name)
    return "matrix" if sum(size > 1 for size in shape) > 1 or (name == "kernel" and shape[1:]) else "bias"


def _likely_axes(role: Role, shape: tuple[int, ...], d_model: int) -> Axes:
    if role in ("scale", "bias") or len(shape) < 2:
        return (None,) * len(shape)
    rows, columns = len(shape) - 2, len(shape) - 1
    embed = next((index for index in (rows, columns, *range(rows)) if shape[index] == d_model), rows)
    inner = rows if embed == columns else embed + 1
    return tuple({embed: "embed", inner: "mlp"}.get(index) for index in range(len(shape)))


def _declaration_of(path: str, made: Any, stacked: bool, d_model: int) -> Declaration:
    """From what `init` gave for one parameter. Whatever that leaves unsaid is guessed from its name and its shape."""
    value = made.value if is_box(made) else made
    shape = value.shape[stacked:]
    role = made.role if isinstance(made, _Declared) else _likely_role(path.rpartition("/")[2], shape)
    axes = made.axes if isinstance(made, _Declared) else None
    axes = tuple(made.names[stacked:]) if isinstance(made, nn.Partitioned) else axes
    axes = _likely_axes(role, shape, d_model) if axes is None else axes
    require(
        value.dtype == "float32", f"The parameter {path} is {value.dtype}.", "Make it float32, and cast it for use."
    )
    require(
        len(axes) == len(shape),
        f"The parameter {path} has the shape {shape}, and the axes {axes}.",
        "Give `declare` a name or None for each axis.",
    )
    require(role != "matrix" or shape[1:], f"The parameter {path} is no matrix.", "Call it a `scale` or a `bias`.")
    active = made.active if isinstance(made, _Declared) else 1.0
    return Declaration(role, ("layers", *axes) if stacked else axes, value.shape, active)


def declared(init: Callable[[], Any], d_model: int) -> dict[str, Any]:
    """The variables that a call of Flax's `init` would make, with a `Declaration` for each parameter. Nothing runs."""
    before = DECLARING.set(True)
    try:
        variables = jax.eval_shape(init)
    finally:
        DECLARING.reset(before)

    def one(path: Any, made: Any) -> Declaration:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return _declaration_of(name, made, name.startswith(("encoder/layers/", "decoder/layers/")), d_model)

    return variables | {"params": jax.tree.map_with_path(one, variables.get("params", {}), is_leaf=is_box)}
