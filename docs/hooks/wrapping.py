"""Marks short inline code, which `style.css` keeps on one line. Longer code may still wrap."""

import re


def on_page_content(content, **_):
    return re.sub(r"<code>([^<\n]{1,28})</code>", r'<code class="short">\1</code>', content)
