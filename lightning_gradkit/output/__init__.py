"""Logger adapters, the run summary and the report page."""
