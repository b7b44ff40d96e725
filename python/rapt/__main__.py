import sys

from rapt.cli import main

sys.exit(main())
