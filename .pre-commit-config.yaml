repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import order
        entry: make lint
        language: system
        pass_filenames: false
        types: [python]
