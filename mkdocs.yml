site_name: haltwise
site_description: Transformers that stop computing where they already know the answer
strict: true
use_directory_urls: false  # So that the built site also opens from a folder.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
exclude_docs: |
  examples/**
  !examples/*/README.md
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Tutorial:
      - start.md
      - tutorial.md
      - tutorial-dna.md
  - Guides:
      - Run a model faster: [accelerate.md, whisper.md, pairs.md, budgets.md, deploying.md, gpus.md]
      - Train a model:
          [classification.md, detection.md, segmentation.md, speech.md, generation.md, pretrained.md, joint.md, long-runs.md]
      - Study halting: [comparing.md, own-loop.md, lab.md, examples/timeseries/README.md]
  - Reference:
      - commands.md
      - data.md
      - configuration.md
      - options.md
      - plugins.md
      - halting.md
      - architecture.md
      - results.md
      - costs.md
      - comparison.md
      - benchmarks.md
