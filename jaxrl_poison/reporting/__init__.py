"""Text tables and HTML reports."""
