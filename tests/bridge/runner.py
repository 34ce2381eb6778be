"""Runs this folder's cases with the runner and the harness of tests/stock. Start it through `run`."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "stock"))
stock_runner = importlib.import_module("main")
for stock_cases in stock_runner.CASES.values():
    stock_cases.clear()
for module in ("program_cases", "wheel_cases"):
    importlib.import_module(module)
sys.exit(stock_runner.main())
