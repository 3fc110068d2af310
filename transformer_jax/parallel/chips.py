"""What known accelerators can do."""

from typing import NamedTuple


class Chip(NamedTuple):
    flops: float  # The vendor's peak for dense bfloat16 products.
    memory: int


# By the start of JAX's `device_kind`, the longer names first.
CHIPS = {
    "TPU v4": Chip(275e12, 32 << 30),
    "TPU v5 lite": Chip(197e12, 16 << 30),
    "TPU v5e": Chip(197e12, 16 << 30),
    "TPU v5": Chip(459e12, 95 << 30),
    "TPU v6 lite": Chip(918e12, 32 << 30),
    "TPU v6e": Chip(918e12, 32 << 30),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40 << 30),
    "NVIDIA A100-PCIE-40GB": Chip(312e12, 40 << 30),
    "NVIDIA A100": Chip(312e12, 80 << 30),
    "NVIDIA H100 PCIe": Chip(756e12, 80 << 30),
    "NVIDIA H100 NVL": Chip(835e12, 94 << 30),
    "NVIDIA H100": Chip(989e12, 80 << 30),
    "NVIDIA H200 NVL": Chip(835e12, 141 * 10**9),
    "NVIDIA H200": Chip(989e12, 141 * 10**9),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for name, chip in CHIPS.items() if device_kind.startswith(name)), None)
