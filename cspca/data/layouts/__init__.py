"""Cohorts as they are published or exported. Each module's `find_cases` gives `None` for another layout."""
