import sys

from rlblocks.experiments.cli import main

sys.exit(main())
