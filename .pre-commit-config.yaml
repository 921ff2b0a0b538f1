# The hooks run the tools in .venv, so that their versions are those that scripts/set-up installed.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(agent|exporter)/.*\.py$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(agent/|exporter/|pyproject\.toml)
        pass_filenames: false
      - id: api-reference
        name: API reference
        entry: .venv/bin/python scripts/generate_api_reference.py
        language: system
        files: ^agent/.*\.py$
        pass_filenames: false
