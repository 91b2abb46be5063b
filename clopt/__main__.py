import sys

from clopt._cli.main import main

sys.exit(main())
