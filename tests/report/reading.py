"""Reads the parts of a written page."""

import html
import json
import re


def text(page, section):
    inner = re.search(rf'<section id="{section}".*?</section>', page, re.S)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inner)).split())


def data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
