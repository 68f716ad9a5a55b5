"""Checks launch() and torch_environ() under real launchers. Run scripts/launcher_check.sh."""
