"""Making a step fit the memory there is."""
