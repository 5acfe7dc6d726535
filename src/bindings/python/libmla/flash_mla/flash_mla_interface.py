"""The module from which some programs import FlashMLA's functions."""

from . import *
