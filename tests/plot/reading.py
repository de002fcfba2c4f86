"""Reads what was drawn on axes."""


def drawn(ax, gid):
    return [each for each in [*ax.get_children(), *ax.containers] if _gid(each) == gid]


def _gid(artist):
    return artist.get_gid() if hasattr(artist, "get_gid") else None


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]
