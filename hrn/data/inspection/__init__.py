"""Looking for damaged photos, copies and slips in names before anything trains."""
