"""Views of results, for the terminal, the browser and spreadsheets."""
