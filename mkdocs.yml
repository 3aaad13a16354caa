site_name: tpuapps
strict: true
theme:
  name: readthedocs
  navigation_depth: 2
nav:
  - index.md
  - Tables: [tables.md, queries.md, functions.md, engine.md, files.md]
  - Sequences: [sequences.md, search.md, mapping.md]
  - Physics and matrices: [grids.md, models.md, linear-algebra.md, graphs.md]
  - Your own algorithms: [programming.md, array-api.md, gradients.md, operators.md, precision.md, export.md]
  - Running: [runtime.md, planner.md, profiles.md, compilers.md, kernels.md, storage.md, scale.md]
  - benchmarks.md
  - architecture.md
  - API reference:
      - reference/tpuapps.md
      - reference/tpuapps.db.md
      - reference/tpuapps.bio.md
      - reference/tpuapps.physics.md
      - reference/tpuapps.linalg.md
      - reference/tpuapps.graph.md
      - reference/tpuapps.ops.md
      - reference/tpuapps.storage.md
      - reference/tpuapps.random.md
      - reference/tpuapps.numpy.md
      - reference/tpuapps.numpy.linalg.md
      - reference/tpuapps.numpy.fft.md
validation:
  omitted_files: warn
  anchors: warn
hooks:
  - scripts/api_reference.py
markdown_extensions:
  - toc:
      permalink: true
