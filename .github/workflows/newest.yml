# We use private parts of TensorFlow and Keras, so a release of theirs can break us.
name: Newest TensorFlow

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      XLA_FLAGS: "" # XLA's own defaults, in place of the tests' cheaper code generation.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - shell: bash
        run: |
          newest=$(pip install --quiet --dry-run --ignore-installed --no-deps --report - tensorflow |
            jq -r '.install[0].metadata.version' | cut -d. -f1,2)
          make test NEWEST="$newest"
