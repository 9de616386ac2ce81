# `make docs` gathers the pages, and leaves the site in build/site.
site_name: rjm_fast
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            force_inspection: true # shared arguments get their text on import
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_bases: false
            show_source: false

nav:
  - README.md
  - Using it:
      - docs/installing.md
      - docs/api.md
      - docs/choosing-q.md
      - docs/transformers.md
      - docs/config-files.md
      - docs/distributed.md
      - docs/reference.md
      - CHANGELOG.md
  - Evidence:
      - docs/performance.md
      - docs/experiments.md
      - docs/running-experiments.md
      - docs/theory.md
      - docs/gpu-checks.md
  - How it works:
      - docs/architecture.md
      - docs/cpu.md
      - docs/triton.md
      - docs/cuda.md
      - CONTRIBUTING.md
