import sys

from tpuapps.cli import main

if __name__ == "__main__":
    sys.exit(main())
