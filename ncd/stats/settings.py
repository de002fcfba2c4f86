"""What a dissection records of how it was made."""

from typing import TypedDict


class Settings(TypedDict, total=False):
    """The arguments of `dissect` as they were used, with plugins by their names.

    Attributes:
        automatic: The arguments that ncd chose.
        units: How many clusters `by` has.
        uses_scale: Whether the scale changes the score.
        ncd: The version.
        given_by: The argument `by`, as it was passed. Only annotations have this and the next.
        whole_numbers: The real columns that may be codes.
        passed_over: By family, a group that fixes it and was not its cluster.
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
    within: str | None
    automatic: list[str]
    units: int
    uses_scale: bool
    ncd: str
    given_by: str | None
    whole_numbers: list[str]
    passed_over: dict[str, str]
