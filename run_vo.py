"""The `vo` command, from a checkout."""

from vo.cli import main

if __name__ == "__main__":
    main()
