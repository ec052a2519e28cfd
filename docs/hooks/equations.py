"""Turns `$…$` and `$$…$$` into MathML, which browsers show with no script and no network."""

import html
import re

from latex2mathml.converter import convert

MARKED = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content, **_):
    def render(match):
        tag, latex = match[1], html.unescape(match[2])
        mathml = convert(latex, display="block" if tag == "div" else "inline")
        return f'<{tag} class="equation">{mathml}</{tag}>'

    return MARKED.sub(render, content)
