"""The plans and the launch of the tiled kernel: W4A16 with many rows, and the input's gradient."""

from ..call import FUSED_ROTATIONS, Call
from ..plan import Address, Launch, Operands, Plan, Schedule, cdiv, kernel
from .launches import FRAG_M, K_TILE, PAIR_N, QUANTISERS, WAVE, kernel_of, scheduled_grid

# From the largest tile down: rows, columns, a wave's pairs of fragments, and the waves along k.
# Each has the number of workgroups for a CU below which the next is faster, by estimate.
PLANS = {
    Plan("tiled", 128, 256, (2, 1)): 1,
    Plan("tiled", 64, 128, (1, 2)): 1,
    Plan("tiled", 32, 128, (1, 2)): 2,
    Plan("tiled", 32, 64, (1, 4)): 1,
    Plan("tiled", 16, 32, (1, 8)): 0,
}
_LOW_ROWS = 32  # decoding takes so long that a lower tile saves little


def variants(call: Call) -> list[Plan]:
    if call.transposed:
        return [] if call.mixture else [*PLANS]
    is_plain = call.activations == "bf16" and not call.mixture
    is_plain &= not call.rotation or (call.rotation.width in FUSED_ROTATIONS and not call.experts)
    return [plan for plan in PLANS if is_plain and plan.rows > _LOW_ROWS]  # split-K has the rest


def candidates(call: Call, units: int) -> list[Plan]:
    """The largest tile that is mostly full and fills the chip, and then the smaller ones."""
    experts = min(call.experts, call.m) or 1
    rows = cdiv(call.m, experts)  # as if they were spread evenly

    def suits(plan: Plan) -> bool:
        tiles = experts * cdiv(rows, plan.rows) * cdiv(call.n, plan.columns)
        return (plan.rows <= _LOW_ROWS or plan.rows < 2 * rows) and tiles >= PLANS[plan] * units

    return [*filter(suits, variants(call))]


def schedule(x: Operands, plan: Plan) -> Schedule:
    call = x.call
    if not call.rotation:
        return Schedule([_product(x, plan)])
    rotated = x._replace(call=call._replace(padding=0), a=Address("scratch"))
    prologue = Launch(
        kernel_of(call, "rotate", "rotate_a"),
        (cdiv(call.k, QUANTISERS * K_TILE), cdiv(call.m, FRAG_M), 1),
        (x.a, rotated.a, x.rotation, call.a_pitch, call.m, call.k),
        threads=QUANTISERS * WAVE,
    )
    return Schedule([prologue, _product(rotated, plan)], call.m * rotated.call.a_pitch)


def _product(x: Operands, plan: Plan) -> Launch:
    call, (pairs, k_waves) = x.call, map(int, plan.options)
    # Each expert, and the rows that belong to none, may end with a tile that is not full.
    down = min(cdiv(call.m, plan.rows) + call.experts, call.m)
    offsets = Address("offsets") if call.experts else None
    return Launch(
        kernel(
            "cdna4/csrc/tiled.hip", "tiled", TILE_ROWS=plan.rows,
            TILE_COLUMNS=plan.columns, PAIRS=pairs, K_WAVES=k_waves, EXPERTS=call.experts,
            Layout="Transposed" if call.transposed else "AlongK", BIAS=call.bias,
        ),
        scheduled_grid(cdiv(call.n, plan.columns), down),
        (offsets, x.a, *x.weights, call.a_pitch, call.m, call.n, call.k, x.c, x.bias),
        k_waves * plan.columns // (pairs * PAIR_N) * WAVE,
    )  # fmt: skip
