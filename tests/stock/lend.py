"""A stock engine on loopback that lends one buffer until its input ends. It prints its name as JSON.

    lend.py WHEEL_FOLDER
"""

import ctypes
import json
import os
import sys

from engines import Stock
from harness import BASE_SETTINGS, P2P

os.environ.update(BASE_SETTINGS | {"MC_FORCE_TCP": "1"})
engine = Stock(sys.argv[1], P2P, "127.0.0.1:0", nics="")
memory = ctypes.create_string_buffer(1 << 16)
engine.register(ctypes.addressof(memory), len(memory))
print(json.dumps({"name": engine.name}), flush=True)
sys.stdin.read()
