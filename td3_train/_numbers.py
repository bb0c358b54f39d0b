"""Numbers in messages."""


def rounded(value: float) -> str:
    """A return, which may have any scale."""
    return f"{value:.1f}" if 1 <= abs(value) < 1e9 or not value else f"{value:.3g}"
