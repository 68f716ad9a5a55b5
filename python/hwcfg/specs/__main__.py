import sys

from hwcfg._cli import main

if __name__ == "__main__":
    sys.exit(main(["specs", *sys.argv[1:]]))
