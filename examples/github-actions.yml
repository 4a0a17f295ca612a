# Copy this to .github/workflows/policy.yml in the application's repository, and set the repository
# variable RLSERVE_SOURCE to what pip should install, such as git+https://HOST/PATH/rlserve@COMMIT.
name: policy

on:
  pull_request:
    paths: ["policies/**", "contract.json"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install rlserve
        run: pip install "$RLSERVE_SOURCE"
        env:
          RLSERVE_SOURCE: ${{ vars.RLSERVE_SOURCE }}
      - name: Check the policies against the contract
        run: rlserve check policies/*.onnx --against contract.json --strict --format github
