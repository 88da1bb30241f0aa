"""Cutting a model into stages, and training them on a worker each."""
