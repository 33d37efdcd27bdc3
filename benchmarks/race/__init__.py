"""jflaxit against jdit, Lightning, Keras and two bare loops: `python -m benchmarks.race --help`."""
