from noiseknob.reports.gathering import _draw  # noqa: F401 (tests/conftest.py still names it here)
