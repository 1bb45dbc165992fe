name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12"]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install system packages, and allow the test cluster its namespaces
        run: |
          bash .ci/install-packages
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test
