"""The commands as functions: each composes the layers below and reads top to bottom."""
