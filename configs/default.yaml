# Every setting at its default.
version: 1
