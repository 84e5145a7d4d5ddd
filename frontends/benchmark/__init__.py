"""The matching benchmark."""
