"""Reads the parts of a written page."""

import html
import json
import re


def text(page, section, tag="section"):
    inner = re.search(rf'<{tag} id="{section}".*?</{tag}>', page, re.S)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inner)).split())


def verdict(page):
    return text(page, "verdict", "div")


def data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
