"""A stock engine on loopback that lends one buffer until its input ends. It prints its name as JSON.

    lend.py WHEEL_FOLDER [NICS]
"""

import ctypes
import json
import os
import sys

from engines import Stock
from harness import BASE_SETTINGS, P2P

wheel, nics = sys.argv[1], "".join(sys.argv[2:])
os.environ.update(BASE_SETTINGS | ({} if nics else {"MC_FORCE_TCP": "1"}))
engine = Stock(wheel, P2P, "127.0.0.1:0", nics)
memory = ctypes.create_string_buffer(1 << 16)
engine.register(ctypes.addressof(memory), len(memory))
print(json.dumps({"name": engine.name}), flush=True)
sys.stdin.read()
