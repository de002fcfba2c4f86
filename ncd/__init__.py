"""Find the neurons of a classifier that detect your concepts.

    acts = ncd.record(model, loader, layers="relu*", classes=names)
    found = ncd.dissect(acts, ncd.Concepts.read("traits.csv"))
    print(found)

Names load on first use, so `import ncd` imports neither torch, numba nor matplotlib.
"""

import lazy_loader

from ncd._version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
