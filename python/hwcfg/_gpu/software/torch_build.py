"""The earlier name, until its callers have moved."""

from hwcfg._gpu.software import installed_torch

installed = installed_torch
