"""What all benchmarks share: clocks, memory ceilings and the report."""
