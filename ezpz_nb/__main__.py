import sys

from ezpz_nb.cli import main

sys.exit(main())
