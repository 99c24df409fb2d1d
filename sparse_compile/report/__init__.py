"""Reads records and presents them. Nothing here measures, or imports torch."""
