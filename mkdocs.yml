site_name: graphattn
site_description: Fast sparse attention for PyTorch, on any pattern or graph.

nav:
  - Start: index.md
  - Glossary: glossary.md
  - Masks and scores: masks.md
  - Long inputs in transformers: transformers.md
  - Patterns and graphs:
      - Attention is a graph: concepts.md
      - Define your own kernel: kernels.md
      - Your own graph or operator: graphs.md
      - Gallery: gallery.md
      - See a learned graph: explain.md
      - Coming from NATTEN: natten.md
      - Coming from PyG: pyg.md
  - Training:
      - Train a model: training.md
      - Your own data: data.md
      - Several GPUs and machines: distributed.md
      - The papers' recipes: recipes.md
      - Compare: compare.md
      - Pretrained models: pretrained.md
      - Export: export.md
  - Models and speed:
      - The two models: models.md
      - Segmentation: segmentation.md
      - Our evidence: evidence.md
      - Back ends: backends.md
      - Performance: performance.md
      - Limits: limits.md
  - Reference:
      - Python API: api.md
      - Commands: commands.md
      - Run format: run-format.md
      - Architecture: architecture.md

exclude_docs: hooks/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # web fonts would need a network
  icon:
    logo: material/graph-outline
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.integrate  # leaves room for 100 columns of code
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      accent: deep orange
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      accent: deep orange
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

extra_css: [style.css]
extra_javascript: [scrolling.js, search.js]
extra:
  polyfills: [assets/iframe-worker.js]  # from hooks/offline.py; else the theme links to a CDN

hooks:
  - docs/hooks/copying.py
  - docs/hooks/equations.py
  - docs/hooks/offline.py
  - docs/hooks/pictures.py
  - docs/hooks/reference.py
  - docs/hooks/search.py
  - docs/hooks/wrapping.py

plugins:
  - search:
      separator: '[\s\-,;:!=|/\[\]()"''`]+|\.(?!\w)|&\w+;'  # ga.TopK stays one word
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {trim_doctest_flags: false}  # for hooks/copying.py
            docstring_section_style: list
            heading_level: 3
            line_length: 72
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.details
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}
