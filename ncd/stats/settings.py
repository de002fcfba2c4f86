"""What a dissection records of how it was made."""

from typing import TypedDict


class Settings(TypedDict, total=False):
    """The arguments of `dissect` as they were used, with plugins by their names.

    Attributes:
        automatic: The arguments that ncd chose.
        units: How many clusters `by` has.
        uses_scale: Whether the scale changes the score.
        ncd: The version.
        whole_numbers: The real columns of annotations that may be codes.
    """

    threshold: float
    fdr: float | None
    min_count: int
    permutations: int
    seed: int
    method: str
    scale: str
    null: str | None
    by: str
    within: str | list[str] | None
    exempt: list[str]
    automatic: list[str]
    units: int
    uses_scale: bool
    ncd: str
    whole_numbers: list[str]
