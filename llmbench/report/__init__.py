"""Views of runs and comparisons, for a terminal, a browser and a spreadsheet."""
