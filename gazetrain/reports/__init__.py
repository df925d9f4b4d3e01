"""Tables, charts and pages of stored results. Nothing here runs a model."""
