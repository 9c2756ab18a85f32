"""`patch`, `unpatch` and `report`: object discovery, method wrappers and their guards."""
