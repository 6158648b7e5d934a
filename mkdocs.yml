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
  - Quantize and train:
      - training.md
      - your-model.md
      - recipes.md
      - data.md
      - loading.md
      - layers.md
      - debugging.md
  - Ship:
      - exporting.md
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
  - Train in other number formats:
      - low-precision.md
      - formats.md
  - Move from another tool:
      - from-tfmot.md
      - from-tflite.md
      - from-vitis.md
      - from-quantemu.md
  - Reference:
      - api.md
      - glossary.md
      - benchmarks.md
      - docker.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
