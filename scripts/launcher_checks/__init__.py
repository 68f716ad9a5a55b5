"""launch() and torch_environ() against real launchers; scripts/launcher_check.sh runs it."""
