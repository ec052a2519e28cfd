"""Makes the copy button give text that runs: with its imports, and without prompts or output.

A block that uses what an earlier one made says so underneath, as does one that is marked
`<!-- not run: WHY -->`. The theme copies a block's `data-copy` in place of its text.
"""

import ast
import doctest
import html
import re

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonConsoleLexer

import graphattn.patterns

MODULES = {
    "np": "import numpy as np",
    "timm": "import timm",
    "torch": "import torch",
    "nn": "from torch import nn",
    "ga": "import graphattn as ga",
}
BLOCK = re.compile(
    r"(?:<!-- not run: (?P<why>[^\n]+?) -->\s*(?:</p>\s*)?)?"
    r'<div class="(?P<classes>[^"]*\bhighlight)">(?P<title><span class="filename">.*?</span>)?'
    r"<pre><span></span><code>(?P<code>.*?)</code></pre></div>",
    re.DOTALL,
)
DOCTEST_FLAG = re.compile(r' *<span class="c1"># doctest:[^<]*</span>')


def on_page_content(content, **_):
    above = set()

    def rewrite(block):
        classes, shown = block["classes"].split(), DOCTEST_FLAG.sub("", block["code"])
        text = html.unescape(re.sub(r"<[^>]+>", "", shown))
        notes = [block["why"][0].upper() + block["why"][1:]] if block["why"] else []
        # Untitled plain text is there to be read, but for a notebook's cell, which has no lexer.
        is_picture = "language-text" in classes and not block["title"]
        if text.startswith(">>> "):
            examples = doctest.DocTestParser().get_examples(text)
            text = "".join(example.source for example in examples if not example.exc_msg)
            imports, _ = lacks(text, ())
            shown = "".join(map(_at_a_prompt, imports)) + shown
            text = "\n".join([*imports, text])
            if "+SKIP" in block["code"]:
                notes.append("Needs the data, files or library that it names")
        elif "doc-signature" in classes or (is_picture and not text.startswith(("%", "!"))):
            classes.append("no-copy")
        elif "language-console" in classes:
            text = "\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", text, re.MULTILINE))
        elif "language-python" in classes:
            imports, needed = lacks(text, above)
            above.update(_bound(ast.parse(text)))
            text = "\n".join([*imports, text])
            if needed:
                notes.append(f"Needs <code>{'</code>, <code>'.join(needed)}</code> from above")
        return (
            f'<div class="{" ".join(classes)}" data-copy="{html.escape(text)}">'
            f"{block['title'] or ''}<pre><span></span><code>{shown}</code></pre></div>"
        ) + "".join(f'<p class="needs">{note}.</p>' for note in notes)

    return BLOCK.sub(rewrite, content)


def lacks(code, above):
    """The imports that `code` lacks, and which of the names `above` it uses."""
    free, bound = set(), set()
    for statement in ast.parse(code).body:
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if isinstance(statement, ast.Assign):  # as in x = layer(x)
            read = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
            free |= read - _bound(statement.value) - bound
        bound |= _bound(statement)
        free |= used - bound
    needed = free.intersection(above) - MODULES.keys() - {"Kernel", "Pattern", "Shape"}
    imports = [line for name, line in MODULES.items() if name in free]
    for package in (graphattn, graphattn.patterns):
        if names := [name for name in package.__all__ if name in free - needed]:
            imports.append(f"from {package.__name__} import {', '.join(names)}")
    return imports, sorted(needed)


def _bound(tree):
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.arg(arg=name)
                | ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
            ):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


def _at_a_prompt(line):
    return highlight(f">>> {line}", PythonConsoleLexer(), HtmlFormatter(nowrap=True))
