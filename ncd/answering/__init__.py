"""From the results of the calls to an answer per concept, in plain words."""
