"""`python -m vo.cli`, for callers that start `vo` with a particular interpreter."""

from vo.cli import main

main()
