site_name: adjepa-bench
site_description: A benchmark that shows whether a latent world model goes blind to its own actions
site_dir: dist/site
strict: true
use_directory_urls: false  # so that the site also opens from the file system

theme:
  name: material
  font: false  # The default fonts are loaded from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [site.css]

nav:
  - Home: index.md
  - Install and run: repository/readme.md
  - Guides:
      - Running: running.md
      - Bring your own model: your-model.md
      - Your own environment: your-environment.md
      - Training: training.md
      - Training data: data.md
      - Reports: reports.md
      - Diagnosis: diagnosis.md
  - Model patterns:
      - Adapters: adapters.md
      - Patch tokens: patterns/tokens.md
      - A history of latents: patterns/history.md
      - A recurrent state: patterns/recurrent.md
      - Another framework: patterns/another-framework.md
  - The benchmark:
      - Scores: scores.md
      - Environments: environments.md
      - Baselines: baselines.md
      - Anchored: anchored.md
      - Foreground: foreground.md
      - Leaderboard rules: leaderboards.md
  - Results:
      - Leaderboards: repository/leaderboards/readme.md
      - Studies: studies/quick.md
      - Speed: speed.md
  - Reference:
      - The model interface: models.md
      - Python API: reference/api.md
      - Environment API: reference/environment-api.md
      - Command line: reference/command-line.md
      - result.json: reference/result-json.md
      - Glossary: glossary.md
  - Development:
      - Architecture: architecture.md
      - Contributing: repository/contributing.md
      - Changelog: repository/changelog.md

exclude_docs: |
  hooks/
  studies/results/
not_in_nav: |
  repository/

validation:
  nav: {omitted_files: warn, absolute_links: warn}
  links: {anchors: warn, absolute_links: warn, unrecognized_links: warn}

hooks:
  - docs/hooks/generated_sections.py
  - docs/hooks/repository_links.py

markdown_extensions:
  - tables
  - pymdownx.escapeall  # The leaderboards escape submitters' text as CommonMark does.
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
