"""Cells simulated with Sionna's 3GPP TR 38.901 models."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastcl import checks
from fastcl.channel.resources import require_memory
from fastcl.channel.trace import Trace, trace_of

SPEC_VERSION = "19.2"
# Sionna's draws depend on how many users it simulates at once.
USERS_PER_CALL = 4
SCENARIOS = ("umi-los", "umi-nlos", "uma-los", "uma-nlos", "indoor-los", "indoor-nlos")


@dataclass(frozen=True)
class Cell:
    """A base station's panel, and users on straight tracks around it. Units are SI.

    With the defaults, snapshots lie 0.2 wavelengths apart, as in the paper.
    """

    name: str = "cell"
    scenario: str = "umi-los"
    carrier: float = 5e9
    bandwidth: float = 100e6
    blocks: int = 18
    speed: float = 12.0
    interval: float = 1e-3
    array: tuple[int, int] = (2, 2)  # Rows and columns of dual-polarised elements.
    spacing: float = 0.5  # In wavelengths.
    tilt: float = 30.0  # Degrees downwards.
    distance: tuple[float, float] = (50.0, 100.0)
    heights: tuple[float, float] = (10.0, 1.5)  # Base station, user.
    user_antenna: tuple[str, str] = ("omni", "cross")  # Sionna's pattern and polarisation.

    def __post_init__(self) -> None:
        checks.choice("scenario", self.scenario, SCENARIOS)
        checks.number("carrier (Hz)", self.carrier, 0.5e9, 100e9)
        checks.number("speed (m/s)", self.speed, 0, 200, above=True)
        for name in ("bandwidth", "interval", "spacing"):
            checks.number(name, getattr(self, name), above=True)
        checks.integer("blocks", self.blocks, 1, 4096)
        if len(self.array) != 2:
            raise ValueError(f"array must be rows and columns, got {self.array}")
        for count in self.array:
            checks.integer("array", count, 1, 32)


_PRESETS = (
    Cell("compact", "umi-nlos", spacing=1.0, tilt=0, distance=(120, 200), heights=(15, 2)),
    # Sionna has no 5G-ALLSTAR table, so UMi LOS stands in for the dense cell's propagation.
    Cell(
        "dense",
        spacing=0.25,
        tilt=10,
        distance=(20, 60),
        heights=(6, 1),
        user_antenna=("38.901", "VH"),
    ),
    Cell("standard"),
    Cell(
        "macro", "uma-nlos", 2.6e9, 20e6, speed=30, tilt=8, distance=(100, 400), heights=(25, 1.5)
    ),
    Cell("millimetre", carrier=28e9, speed=2.5, tilt=10, distance=(20, 80)),
    Cell(
        "indoor", "indoor-nlos", 3.5e9, speed=1.2, interval=0.01, distance=(5, 30), heights=(3, 1)
    ),
)
CELLS = {cell.name: cell for cell in _PRESETS}


def simulate_cell(cell: Cell, users: int = 64, snapshots: int = 168, seed: int = 0) -> Trace:
    """One cell's downlink channels, with path loss and shadowing. Global RNGs stay as they were."""
    users, snapshots = checks.integer("users", users), checks.integer("snapshots", snapshots)
    seed = checks.integer("seed", seed, 0)
    shape = (users, snapshots, cell.blocks, 2 * math.prod(cell.array), 2)
    # Sionna holds several copies of some 500 rays for each antenna pair and snapshot.
    rays = 16_000 * USERS_PER_CALL * snapshots * math.prod(shape[3:])
    require_memory(8 * math.prod(shape) + rays, f"simulating {cell.name}")
    h = np.empty(shape, np.complex64)
    with torch.random.fork_rng():  # Importing Sionna, and seeding it, reseed torch.
        from sionna.phy import config
        from sionna.phy.channel import cir_to_ofdm_channel

        config.seed = seed
        model, generator = _model(cell), torch.Generator().manual_seed(seed)
        frequencies = (torch.arange(cell.blocks) - (cell.blocks - 1) / 2) * (
            cell.bandwidth / cell.blocks
        )
        for first in range(0, users, USERS_PER_CALL):
            model.set_topology(**_topology(cell, generator))
            response = cir_to_ofdm_channel(frequencies, *model(snapshots, 1 / cell.interval))
            # From [user, 1, rx, 1, tx, time, block].
            h[first : first + USERS_PER_CALL] = (
                response[: users - first, 0, :, 0].permute(0, 3, 4, 2, 1).numpy()
            )
    return trace_of(h, cell.name, f"Sionna, TR 38.901 {cell.scenario}, seed {seed}")


def _model(cell: Cell) -> Any:
    from sionna.phy.channel import tr38901

    shared = {"carrier_frequency": cell.carrier, "device": "cpu", "precision": "single"}
    pattern, polarisation = cell.user_antenna
    spacing = {f"element_{way}_spacing": cell.spacing for way in ("vertical", "horizontal")}
    settings = shared | {
        "bs_array": tr38901.PanelArray(*cell.array, "dual", "cross", "38.901", **spacing, **shared),
        "ut_array": tr38901.PanelArray(1, 1, "dual", polarisation, pattern, **shared),
        "direction": "downlink",
        "spec_version": SPEC_VERSION,
    }
    family = cell.scenario.partition("-")[0]
    if family == "indoor":
        return tr38901.InH(**settings)
    return {"umi": tr38901.UMi, "uma": tr38901.UMa}[family](o2i_model="low", **settings)


def _topology(cell: Cell, generator: torch.Generator) -> dict[str, Any]:
    """Independent links, each with a base station at the origin."""
    place, bearing, heading = torch.rand(3, USERS_PER_CALL, 1, generator=generator)
    distance = cell.distance[0] + place * (cell.distance[1] - cell.distance[0])
    bearing, heading, zero = 2 * math.pi * bearing, 2 * math.pi * heading, 0 * place

    def vectors(*coordinates: torch.Tensor) -> torch.Tensor:
        return torch.stack(coordinates, -1)

    return {
        "ut_loc": vectors(
            distance * bearing.cos(), distance * bearing.sin(), zero + cell.heights[1]
        ),
        "bs_loc": vectors(zero, zero, zero + cell.heights[0]),
        "ut_orientations": vectors(heading, zero, zero),
        "bs_orientations": vectors(zero, zero + math.radians(cell.tilt), zero),
        "ut_velocities": cell.speed * vectors(heading.cos(), heading.sin(), zero),
        "in_state": torch.full_like(zero, cell.scenario.startswith("indoor"), dtype=torch.bool),
        "los": cell.scenario.endswith("-los"),
    }
