"""RoPE frequencies in decimal arithmetic, which unlike libm is the same on every machine."""

from contextlib import AbstractContextManager
from decimal import Context, Decimal, localcontext

TAU = Decimal("6.283185307179586476925286766559")


def fixed_precision() -> AbstractContextManager[Context]:
    return localcontext(Context(prec=28))


def plain_turns(base: float, head_dim: int) -> list[Decimal]:
    """How much of a whole turn each pair of a head makes from one position to the next."""
    ratio = Decimal(base) ** (Decimal(-2) / head_dim)
    return [ratio**pair / TAU for pair in range(head_dim // 2)]


def llama3_divisors(
    base: float, head_dim: int, factor: float, low: float, high: float, context: int
) -> list[float]:
    """Pairs that turn fewer than `low` times in the context slow by `factor`; over `high`, not."""
    with fixed_precision():
        turns = [float(turn * context) for turn in plain_turns(base, head_dim)]
    kept = [min(max((count - low) / (high - low), 0.0), 1.0) for count in turns]
    return [1 / ((1 - share) / factor + share) for share in kept]
