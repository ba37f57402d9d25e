"""Protocol, metadata and statistics that the studies share."""
