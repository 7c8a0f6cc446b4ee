"""Every figure of docs/performance.md, from one run: `python -m benchmarks.speed --help`."""
