"""The demo: data made on the spot, five small models, and their benchmarks."""
