"""The CPUs, the memory, the launchers, and a rank's share of the machine."""
