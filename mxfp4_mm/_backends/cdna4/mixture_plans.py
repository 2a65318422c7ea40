"""gfx950's plans for a grouped product, and for a whole layer of experts."""

from collections.abc import Iterator

from mxfp4_mm._formats import BLOCK

from ..call import Call, Mixture
from ..plan import Plan, cdiv
from ..sources import constants
from .launches import FRAG_N, K_TILE, MOST_PAIRS, PAIR_N, fits_registers, rotation_widths
from .mixtures import MOST_SCANNED, most_tokens

_MOST_K_TILES, _MOST_WAVES = constants("cdna4/csrc/one_row.hip", "MOST_K_TILES", "MOST_WAVES")
(_STAGE_K_TILES,) = constants("cdna4/csrc/grouped.hip", "STAGE_K_TILES")
_COLUMNS = MOST_PAIRS * PAIR_N
_LOW = Plan("grouped", 16, _COLUMNS, ("ONCE",))
_HIGH = Plan("grouped", 32, _COLUMNS, ("CACHED",))
# Past either, too many rows that each have a workgroup would read the same weights.
_MOST_LONE_TOKENS, _EXPERTS_PER_LONE_ROW = 8, 2
_MOST_IDLE = 2048  # workgroups that find no rows; starting more takes longer than sorting does


def variants(call: Call) -> Iterator[Plan]:
    high = [_HIGH] if fits_registers(call, _HIGH.rows, _STAGE_K_TILES) else []
    if not (mixture := call.mixture):
        yield from (_LOW, *high)
    elif most_tokens(call, mixture) > 0:
        for plan in _sorted(_LOW), _LOW, *map(_sorted, high):
            yield plan._replace(then=plan)
        if mixture.choices <= _MOST_WAVES and rotation_widths(call) <= {BLOCK}:
            yield from (_one_row(call, mixture, policy) for policy in ("ONCE", "CACHED"))


def candidates(call: Call) -> list[Plan]:
    """The last variant that suits comes first. The first variant suits any call."""
    return sorted(variants(call), key=lambda plan: _suits(plan, call))[::-1]


def _suits(plan: Plan, call: Call) -> bool:
    """Nothing here knows the routing, so it takes the rows to be spread evenly."""
    if plan.rows == _HIGH.rows:
        return call.m > call.experts * _LOW.rows
    if not (mixture := call.mixture) or "sorted" in plan.options:
        return True
    if plan.kernel == "one_row":
        tokens = call.m // mixture.choices
        is_sparse = tokens <= _MOST_LONE_TOKENS and call.m * _EXPERTS_PER_LONE_ROW <= call.experts
        return is_sparse and tokens > 1 if "CACHED" in plan.options else tokens <= 1
    idle = (call.m - call.experts) * cdiv(call.n + mixture.down.n, _COLUMNS)
    return call.m <= MOST_SCANNED and idle <= _MOST_IDLE


def _sorted(plan: Plan) -> Plan:
    return plan._replace(options=(*plan.options, "sorted"))


def _one_row(call: Call, mixture: Mixture, policy: str) -> Plan:
    def product(k: int, parts: int) -> Plan:
        """Equal stages, each of whole scale tiles, and a wave for each if there are enough."""
        most_splits, scale_tiles = _MOST_WAVES // parts, cdiv(k, 2 * K_TILE)
        stages = cdiv(2 * scale_tiles, _MOST_K_TILES)
        splits = cdiv(stages, own := cdiv(stages, most_splits))
        return Plan("one_row", 1, FRAG_N, (policy, 2 * cdiv(scale_tiles, splits * own)), splits)

    return product(call.k, 2)._replace(then=product(mixture.down.k, mixture.choices))
