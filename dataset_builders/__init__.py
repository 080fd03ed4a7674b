"""From raw sources to dataset releases."""
