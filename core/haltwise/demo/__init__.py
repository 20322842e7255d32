"""The demo: data made on the spot, three small models, and their benchmarks."""
