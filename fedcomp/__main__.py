import sys

from fedcomp.cli.main import main

sys.exit(main())
