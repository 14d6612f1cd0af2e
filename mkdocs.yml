site_name: recsys
site_description: Recommendations and customer segments from a file of purchases or ratings.
strict: true
use_directory_urls: false # so that the built site also opens from a folder

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc: { permalink: true }

plugins:
  - search
  - cyclopts
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            # Griffe cannot see that `register` makes a dataclass, whose fields are its parameters.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            extensions: [pipelines/reference.py]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - getting-started.md
  - recipes.md
  - migrating.md
  - Data:
      - input-files.md
      - exports.md
      - attributes.md
      - sources.md
  - Lists:
      - recommending.md
      - evaluation.md
      - models.md
      - ratings.md
      - own-model.md
  - Segments:
      - segments.md
      - report.md
      - clustering.md
  - In production:
      - nightly.md
      - outputs.md
      - clusters.md
      - benchmarks.md
  - How it works:
      - worked-example.md
      - rank.md
      - architecture.md
      - contributing.md
  - Reference:
      - commands.md
      - api.md
      - model-file.md
