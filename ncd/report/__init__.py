"""A dissection as one HTML file that works offline.

found.report("report.html", acts=acts, show=lambda item, position: images[item])
"""

from ncd.report.audio import Audio
from ncd.report.page import write_report

__all__ = ["Audio", "write_report"]
