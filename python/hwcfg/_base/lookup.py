"""Exports two functions of stored.py."""

from hwcfg._base.stored import number_at as number_at
from hwcfg._base.stored import value_at as value_at
