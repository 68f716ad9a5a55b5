"""Does what start.py does, after adding the two calls that TraceML needs in a custom loop."""

import importlib

from job_checks.programs import main, training

if __name__ == "__main__":
    traceml = importlib.import_module("traceml_ai")
    traceml.init(mode="auto")
    training.around_step = traceml.trace_step
    main()
