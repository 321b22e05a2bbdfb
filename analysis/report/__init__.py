"""The HTML report and its server."""
