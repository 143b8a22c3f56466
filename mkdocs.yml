site_name: lightning-unlearn
site_description: Delete samples from a model trained with PyTorch Lightning
site_dir: build/site
use_directory_urls: false # The built site also opens straight from disk.
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/site_links.py]

theme:
  name: material
  font: false # Web fonts would be fetched from another host.
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "!^(on_.*|setup|teardown)$", "^__version__$"] # No Lightning hooks.
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start here:
      - Overview: index.md
      - installing.md
      - tutorial.md
      - choosing.md
      - faq.md
      - glossary.md
  - Erasing:
      - requests.md
      - isolation.md
      - recipes.md
      - changing-data.md
      - lineage.md
      - sisa.md
      - sisa-serving.md
      - ridge.md
      - approximate.md
  - Evidence:
      - evaluation.md
      - compare.md
      - receipts.md
      - receipt-format.md
  - Operating:
      - queue.md
      - cli.md
      - store.md
      - remote-store.md
      - copies.md
      - scale.md
      - faults.md
      - processes.md
      - fsdp.md
  - Integrations:
      - huggingface.md
      - trainer-shards.md
      - language-models.md
      - yolo.md
      - federated.md
      - flower.md
      - mpu.md
  - API reference:
      - reference/core.md
      - reference/methods.md
      - reference/evaluation.md
      - reference/federated.md
      - reference/integrations.md
  - Contributing:
      - contributing/architecture.md
      - contributing/extending.md
