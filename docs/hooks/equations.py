"""Turns `$…$` and `$$…$$` into MathML, which browsers show with no script and no network."""

import html
import logging
import re

from latex2mathml.converter import convert

MARKED = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content, page, **_):
    def render(match):
        tag, latex = match[1], html.unescape(match[2])
        latex = latex.replace("{aligned}", "{align*}")  # the converter knows only the second
        mathml = convert(latex, display="block" if tag == "div" else "inline")
        if (
            "\\" in mathml or "<mi>&</mi>" in mathml
        ):  # the converter passes on what it does not know
            logging.getLogger("mkdocs.hooks").warning("%s: cannot render %s", page.url, latex)
        return f'<{tag} class="equation">{mathml}</{tag}>'

    return MARKED.sub(render, content)
