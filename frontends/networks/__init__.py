"""The torch definitions. Importing any module here imports torch."""
