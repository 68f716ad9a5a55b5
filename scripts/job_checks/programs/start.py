"""The script that Python or torchrun starts. Usage: start.py MODULE.FUNCTION [NUMBER...]"""

from job_checks.programs import main

if __name__ == "__main__":
    main()
