# scripts/docs runs this, on a copy of the pages and of the files that they link to.
site_name: collector
docs_dir: build/manual-source
site_dir: build/manual
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /docs/README.md
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options: { warnings: false }
nav:
  - README.md
  - Guides:
      - docs/guides/recording.md
      - docs/guides/loading.md
      - docs/guides/converting.md
      - docs/guides/replay.md
      - docs/guides/gpu.md
      - docs/guides/robot-data.md
      - docs/guides/curating.md
      - docs/guides/trainers.md
      - docs/guides/real-world.md
      - docs/guides/migrating.md
      - docs/guides/planet.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/commands.md
      - docs/reference/recorders.md
      - docs/reference/writers.md
      - docs/reference/interruptions.md
      - docs/reference/frames.md
      - docs/reference/sensors.md
      - docs/reference/environments.md
      - docs/reference/collecting.md
      - docs/reference/dataset.md
      - docs/reference/views.md
      - docs/reference/loader.md
      - docs/reference/samplers.md
      - docs/reference/windows.md
      - docs/reference/transforms.md
      - docs/reference/distributed.md
      - docs/reference/adding.md
      - docs/reference/viewer.md
      - docs/reference/replaying.md
      - docs/reference/alignment.md
      - docs/reference/converting.md
      - docs/reference/sources.md
      - docs/reference/tables.md
      - docs/reference/lerobot.md
      - docs/reference/exporting.md
      - docs/reference/importers.md
      - docs/reference/object-stores.md
      - docs/reference/scale.md
  - docs/performance.md
  - benchmarks/README.md
  - schema/README.md
  - docs/architecture.md
  - CHANGELOG.md
