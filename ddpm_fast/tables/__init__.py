"""Coefficients, one row per timestep: what a row means, its formulas, and the tables that cache them."""
