"""Lets the search work when the site is opened from disk.

Browsers start no worker from a `file:` address, and the theme's remedy comes from a CDN. A worker
may start from a string, though. The theme looks for "iframe-worker" in the name of a replacement.
"""

import json
from pathlib import Path

from mkdocs.structure.files import File

SCRIPT = """if (location.protocol === "file:") {
  const address = URL.createObjectURL(new Blob([%s], {type: "text/javascript"}));
  window.Worker = class extends Worker { constructor() { super(address); } };
}
"""


def on_files(files, config):
    workers = Path(config.theme.dirs[0], "assets/javascripts/workers")
    source = next(workers.glob("search.*.js")).read_text(encoding="utf-8")
    script = SCRIPT % json.dumps(source)
    files.append(File.generated(config, "assets/iframe-worker.js", content=script))
