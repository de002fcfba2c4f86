site_name: ncd
site_description: What a neural network has learnt about your concepts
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
  - Worked examples:
      - Images: images.md
      - Text: text.md
      - Speech: speech.md
      - Tables: tables.md
      - Studies of pretrained models: questions.md
      - Larger studies: examples.md
  - Your model and concepts:
      - Recording a model: models.md
      - The right rows, or a refusal: rows.md
      - Concept tables and labels: concepts.md
      - Annotations: annotations.md
  - Which neurons detect it?:
      - Detectors: detectors.md
      - Can I trust these detectors?: trust.md
      - Neurons that mix concepts: formulas.md
      - Confounds: confounds.md
  - Is it encoded, and where?:
      - Probes: probes.md
      - Directions and features: features.md
  - Does the model use it?:
      - Ablation: ablation.md
  - Which groups have lost it?:
      - Comparing groups: comparing.md
  - Sharing results:
      - The four answers: answers.md
      - Plots and the report: plots-and-report.md
  - Reference:
      - The command line: command-line.md
      - Scale: scale.md
      - Writing a plugin: plugins.md
      - The method: method.md
      - Calibration: calibration.md
      - Performance: performance.md
      - Stored formats: format.md
      - API: api.md
      - A map of the code: code.md
