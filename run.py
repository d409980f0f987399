"""The same as `noiseknob run`: python run.py -m schedule.lam=0.8,1.0,1.3"""

import sys

from noiseknob.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
