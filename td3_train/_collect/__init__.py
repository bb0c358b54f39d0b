"""Getting transitions: exploration, the collector, and Ray's workers."""
