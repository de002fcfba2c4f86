site_name: ncd
site_description: Concept detectors in neural classifiers
theme:
  name: readthedocs
  navigation_depth: 2
markdown_extensions:
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_options: {returns_multiple_items: false}
nav:
  - Getting started: index.md
  - Guides:
      - Dissect your own model: models.md
      - The right rows, or a refusal: rows.md
      - Concept tables: concepts.md
      - Annotations: annotations.md
      - Formulas: formulas.md
      - Does my model encode a confound?: confounds.md
      - Can I trust these detectors?: trust.md
      - Probes: probes.md
      - Directions and features: features.md
      - Does the model use it?: ablation.md
      - Comparing groups: comparing.md
      - Plots and the report: plots-and-report.md
      - The command line: command-line.md
      - Writing a plugin: plugins.md
      - Scale: scale.md
      - Three questions on real models: questions.md
      - Examples: examples.md
  - Reference:
      - The method: method.md
      - Stored formats: format.md
      - Performance: performance.md
      - API: api.md
