"""From the store's families to the formats that scrapers read."""
