"""Speed against the memory ceiling and other libraries. Run `python -m benchmarks`."""
