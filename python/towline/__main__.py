"""`python -m towline`, for an environment whose programs are not on the PATH."""

import os
import sys

from towline._program import find

os.execv(find(), ["towline", *sys.argv[1:]])
