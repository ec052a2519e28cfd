"""Completes the search index. `search.js` rewrites queries to match.

- A table row that starts with an anchor, as an option or a word of the glossary does, is an entry.
- An API entry is also known by its dotted name.
- A flag is one word, and so are Top-k and k-NN. Their hyphens become non-breaking ones, as the
  search takes `-` for "without". `search.js` turns them back in what it shows.
"""

import json
import re
from pathlib import Path

from mkdocs.plugins import event_priority

ROW_OR_HEADING = re.compile(
    r'<tr>\s*<td><\w+ [^>]*?id="(?P<anchor>[^"]+)"[^>]*>(?P<title>[^<]+).*?</td>(?P<text>.*?)</tr>'
    r"|<h[12] [^>]*>(?P<heading>[^<]*)",
    re.DOTALL,
)
ONE_WORD = re.compile(r"(?<![\w-])--[a-z][\w-]*|\b(?:[Tt]op-k|k-NN)\b")

rows = {}


def on_page_content(content, page, **_):
    rows[page.url], heading = [], ""
    for found in ROW_OR_HEADING.finditer(content):
        heading = found["heading"] or heading
        if found["anchor"]:
            text = f"{heading}: {re.sub('<[^>]+>', '', found['text']).strip()}"
            location = f"{page.url}#{found['anchor']}"
            entry = {"location": location, "title": found["title"], "text": text, "boost": 2}
            rows[page.url].append(entry)


@event_priority(-50)  # after the index is written, and before it is copied for offline use
def on_post_build(config):
    path = Path(config.site_dir, "search/search_index.json")
    index = json.loads(path.read_text(encoding="utf-8"))
    index["docs"] += [row for page in rows.values() for row in page]
    for entry in index["docs"]:
        if name := re.search(r"#graphattn\.(?!patterns$)(.+)", entry["location"]):
            entry["title"] += f" ({'.'.join(f'ga.{name[1]}'.split('.')[-2:])})"
        for field in ("title", "text"):
            entry[field] = ONE_WORD.sub(lambda word: word[0].replace("-", "\u2011"), entry[field])
    path.write_text(json.dumps(index), encoding="utf-8")
