"""Measures urnic beside its peers. scripts/bench starts it; docs/performance.md has the method."""
