site_name: tfquant
site_description: Quantization for Keras 3 and TensorFlow 2
strict: true
use_directory_urls: false  # so that the site also opens from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Quantize:
      - loading.md
      - data.md
      - recipes.md
      - layers.md
      - training.md
      - your-model.md
      - repair.md
      - debugging.md
  - Ship:
      - targets.md
      - onnx.md
      - transformers.md
      - language-models.md
      - tflite.md
      - microcontrollers.md
      - budgets.md
      - streaming.md
      - ryzen-ai.md
      - gpu.md
      - frozen-graphs.md
  - Research:
      - formats.md
      - low-precision.md
  - Move over:
      - from-tfmot.md
      - from-vitis.md
      - from-quantemu.md
  - Reference:
      - api.md
      - glossary.md
      - benchmarks.md
      - docker.md
      - CHANGELOG.md
  - Develop:
      - CONTRIBUTING.md
      - architecture.md
