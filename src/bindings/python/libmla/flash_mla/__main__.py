"""Prints a folder for PYTHONPATH, with which `import flash_mla` gives this package."""

from pathlib import Path

print(Path(__file__).with_name("_alias"))
