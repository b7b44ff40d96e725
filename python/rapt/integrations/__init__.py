"""Adapters for frameworks. Importing one registers Rapt with its framework."""
