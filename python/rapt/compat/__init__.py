"""Modules that stand in for other libraries, with their names, argument orders and meanings."""
