"""launch() against real launchers; scripts/launcher_check.sh runs it."""
