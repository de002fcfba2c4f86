"""Shape traits of the handwritten digits, as the plugin `digits`. The table is model-labelled."""

from ncd.concepts.table import Concepts


def digit_traits() -> Concepts:
    """Return five shape traits of the classes "0" to "9" of scikit-learn's digits.

    A trait does not apply to a digit that is commonly written both with and without it, as 4 is
    with a closed or an open top.
    """
    return Concepts.from_sets(
        {
            "loop": {"present": [0, 6, 8, 9], "absent": [1, 2, 3, 5, 7]},
            "straight_strokes": [1, 4, 7],
            "top_bar": {"present": [5, 7], "absent": [0, 1, 4, 6, 8, 9]},
            "open_left": {"present": [2, 3, 5, 9], "absent": [0, 4, 6, 8]},
            "open_upper_right": [5, 6],
        },
        classes=range(10),
    )
