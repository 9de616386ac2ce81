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
  - For users:
      - docs/installing.md
      - docs/api.md
      - docs/choosing-q.md
      - docs/recipes.md
      - docs/sampled-gradient.md
      - docs/transformers.md
      - docs/config-files.md
      - docs/distributed.md
      - docs/performance.md
      - docs/experiments.md
      - docs/running-experiments.md
      - docs/theory.md
      - docs/reference.md
      - CHANGELOG.md
  - For contributors:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/cpu.md
      - docs/triton.md
      - docs/cuda.md
      - docs/gpu-checks.md
