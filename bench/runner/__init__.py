"""Measures urnic beside its peers. scripts/bench starts it;

docs/reference/performance.md has the method.
"""
