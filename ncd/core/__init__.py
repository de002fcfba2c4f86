"""What every other part needs: errors, plugins, provenance, the budget, progress and files."""
